#pragma once

#include <cstdint>

#include "nibble/data_type.hpp"

namespace nibble::selector {

/// The tokens of one page of the KV cache.
inline constexpr std::int64_t page_tokens = 32;

/// How one layer's keys, or its values, lie in a page: for each head its `page_tokens` rows, and then a float for each
/// row to multiply it by, unless the rows are f32. Kernels find a row through cl_kernels/attention/kv_pages.h.
struct KvFormat {
  /// f32; f16, with powers of two as scales; or u8, where 128 stands for 0.
  DataType type;
  std::int64_t heads, dim;

  bool has_scales() const { return type != DataType::f32; }
  std::int64_t scales_at() const { return page_tokens * dim * bit_width(type) / 8; }
  std::int64_t head_bytes() const { return scales_at() + (has_scales() ? 4 * page_tokens : 0); }
  std::int64_t page_bytes() const { return heads * head_bytes(); }
};

}  // namespace nibble::selector
