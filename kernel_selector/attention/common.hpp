#pragma once

#include <algorithm>
#include <numeric>

#include "base/arithmetic.hpp"
#include "kernel_selector/attention/attention.hpp"

/// What the selector files of the attention kernels share.
namespace nibble::selector {

/// The heads that share keys.
inline std::int64_t head_group(const Attention& attention) { return attention.heads / attention.kv_heads; }

inline std::int64_t row_count(const Attention& attention) { return attention.geometry.queries * head_group(attention); }

/// Whether one work-group can take all the rows of a KV head, so that the keys are split instead.
inline bool splits_keys(const Attention& attention) {
  return attention.geometry.queries == 1 && head_group(attention) <= 16;
}

/// Empty if cl_kernels/attention/attention_walk.h can serve it on this device.
std::string mma_refusal(const Attention& attention, const DeviceCaps& device);

/// The size of that file's AttentionMemory, when the keys are split and when they are not.
std::int64_t walk_local_bytes(const Attention& attention, std::int64_t warps, bool split);

/// The constants of cl_kernels/attention/attention.h.
void define_attention(Defines& defines, const Attention& attention);

/// A launch with the constants and arguments of cl_kernels/attention/attention.h, and one work-group a KV head.
Launch attention_launch(std::string_view source, const Attention& attention, const DeviceCaps& device, Tier tier,
                        std::int64_t group_size);

/// The plan of a kernel that takes blocks of `rows` rows, after the new rows are appended.
Plan plan_rows(Launch launch, const Attention& attention, const DeviceCaps& device, std::int64_t rows);

/// The one-launch plan of a kernel that splits the keys among `work_groups` work-groups in all, or `most` a head.
Plan plan_splits(Launch launch, const Attention& attention, std::int64_t work_groups, std::int64_t most);

}  // namespace nibble::selector
