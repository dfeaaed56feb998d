#pragma once

#include "kernel_selector/plan.hpp"

namespace nibble::selector {

inline constexpr std::int64_t most_top_logprobs = 20;

/// The log probabilities that are wanted of one row of f32 logits. The kernels' Score, field for field.
struct Score {
  std::int32_t row = 0;
  /// A token, or the inverted bits of its Draw::token_slot.
  std::int32_t token = 0;
  /// How many of the most likely tokens are wanted too. The vocabulary must have that many.
  std::int32_t top = 0;
  /// Where its words go: the token's log probability, and then each likely token and its own.
  std::int32_t output_at = 0;

  std::int32_t output_end() const { return output_at + 1 + 2 * top; }
};

/// Scores several rows at once. A row's result does not depend on the others.
///
/// Inputs: the logits; 32-bit words with the scores from `scores_at` on; `working_bytes` of memory; and the tokens that
/// have been drawn. Output: 32-bit words.
struct Logprobs {
  std::int64_t vocabulary = 0;
  std::vector<Score> scores = {};
  std::int64_t scores_at = 0;

  std::int64_t working_bytes() const;
};

Plan plan(const Logprobs& logprobs, const DeviceCaps& device);

}  // namespace nibble::selector
