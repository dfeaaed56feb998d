#pragma once

#include <limits>

#include "kernel_selector/kernel.hpp"

namespace nibble::selector {

/// How one token is chosen from one row of f32 logits. The kernels' Settings, field for field.
struct Draw {
  std::uint32_t seed_low = 0, seed_high = 0;
  std::int32_t vocabulary = 0;
  /// Its row of the logits, and the place in the text that its token will have.
  std::int32_t row = 0, position = 0;
  /// Its row of Seen bits, if it `reads_seen`, and its place in the output.
  std::int32_t seen_slot = 0, token_slot = 0;
  /// 0 for greedy choice, which has no top-k or top-p.
  std::int32_t random = 0;
  /// 0 keeps all.
  std::int32_t top_k = 0;
  float inverse_temperature = 0, top_p = 1, penalty = 1;
  /// How far below the highest logit a token is still kept: the temperature times log(min_p).
  float min_p_gap = -std::numeric_limits<float>::infinity();
  /// They are taken off the chosen token's offset.
  float presence_penalty = 0, frequency_penalty = 0;
  /// Its row of the offsets, and where its mask starts among the words; -1 for none.
  std::int32_t offset_slot = -1, mask_at = -1;
  /// Rules out the tokens that are marked Seen::is_stop.
  std::int32_t bans_stops = 0;
  /// Unless it is -1, the draw is void if an earlier launch has left another token than this in the slot before.
  std::int32_t after = -1;

  /// Whether it writes to its rows of Seen bits or of offsets.
  bool counts_tokens() const { return penalty != 1 || presence_penalty != 0 || frequency_penalty != 0; }
  bool reads_seen() const { return penalty != 1 || presence_penalty != 0 || bans_stops != 0; }
};

/// What a sequence's byte says of a token.
struct Seen {
  static constexpr std::uint8_t in_text = 1, in_answer = 2, is_stop = 4;
};

/// A temperature of 0 is greedy choice. The rows and slots are left to fill in.
Draw make_draw(std::int64_t vocabulary, float temperature = 0, std::int64_t top_k = 0, float top_p = 1,
               float repetition_penalty = 1, std::uint64_t seed = 0, float min_p = 0);

/// What stands in a token's place if the logits allow none, or the draw is void.
enum class NoToken : std::int8_t { nan_logit = -1, all_ruled_out = -2, void_draw = -3 };

/// Makes several draws at once. A draw's token does not depend on the others.
///
/// Inputs: the logits; a row of Seen bytes for each `seen_slot`; `sample_state_bytes` for each draw, which start as
/// zeros; 32-bit words with the masks, and the draws from `draws_at` on; and a row of f32 for each `offset_slot`, which
/// is added to the logits. The chosen token's byte and offset are brought up to date. Output: an i32 for each
/// `token_slot`.
struct Sample {
  std::vector<Draw> draws;
  std::int64_t draws_at = 0;
};

inline constexpr std::int64_t sample_state_bytes = 16384;

KernelList<Sample> kernels(const Sample&);

}  // namespace nibble::selector
