#pragma once

#include <algorithm>
#include <numeric>

#include "base/arithmetic.hpp"
#include "kernel_selector/attention/attention.hpp"

/// What the selector files of the attention kernels share.
namespace nibble::selector {

inline constexpr std::size_t partials_arg = Attention::step_input + 2;

/// The heads that share keys.
inline std::int64_t head_group(const Attention& attention) { return attention.heads / attention.kv_heads; }

inline bool is_ragged(const Attention& attention) { return attention.decoding + attention.prompts > 0; }

/// The most sequences with one query.
inline std::int64_t decoding_count(const Attention& attention) {
  return is_ragged(attention) ? attention.decoding : attention.geometry.queries == 1 ? attention.batch : 0;
}

inline bool has_prompts(const Attention& attention) {
  return is_ragged(attention) ? attention.prompts > 0 : attention.geometry.queries != 1;
}

/// Whether some sequences have one query and one work-group can take all its rows, so that the keys are split instead.
inline bool can_split_keys(const Attention& attention) {
  return decoding_count(attention) != 0 && head_group(attention) <= 16;
}

/// Whether that holds for all sequences.
inline bool splits_keys(const Attention& attention) { return can_split_keys(attention) && !has_prompts(attention); }

/// Empty if cl_kernels/attention/attention_walk.h can serve it on this device.
std::string mma_refusal(const Attention& attention, const DeviceCaps& device);

/// The size of that file's AttentionMemory, when the keys are split and when they are not.
std::int64_t walk_local_bytes(const Attention& attention, std::int64_t warps, bool split);

/// The constants of cl_kernels/attention/attention.h.
void define_attention(Defines& defines, const Attention& attention);

/// A launch with the constants and arguments of cl_kernels/attention/attention.h, and one work-group a KV head.
Launch attention_launch(std::string_view source, const Attention& attention, const DeviceCaps& device, Tier tier,
                        std::int64_t group_size);

/// Adds a kernel that takes blocks of `rows` rows, and before it the append of their keys and values. It leaves the
/// sequences of one query alone if `add_splits` is to follow.
void add_rows(Plan& plan, Launch launch, const Attention& attention, const DeviceCaps& device, std::int64_t rows,
              bool splits_follow);

/// What one split of a KV head's keys leaves to be merged.
std::int64_t partial_bytes(const Attention& attention);

/// Adds a kernel for the sequences of one query, which appends by itself. It splits their keys among `work_groups`
/// work-groups in all, or `most` a head.
void add_splits(Plan& plan, Launch launch, const Attention& attention, std::int64_t work_groups, std::int64_t most);

/// Adds attention_mma's launch for the sequences of one query.
void add_mma_splits(Plan& plan, const Attention& attention, const DeviceCaps& device);

/// Whether attention_tiled can split the keys on this device, and its launch for that.
bool can_split_tiled(const Attention& attention, const DeviceCaps& device);
void add_tiled_splits(Plan& plan, const Attention& attention, const DeviceCaps& device);

}  // namespace nibble::selector
