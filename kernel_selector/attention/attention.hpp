#pragma once

#include <optional>

#include "kernel_selector/kernel.hpp"

namespace nibble::selector {

/// Scaled dot-product attention, with or without a KV cache. cl_kernels/attention/attention.h has the details.
struct Attention {
  enum Input : std::uint8_t {
    q_input,
    k_input,
    v_input,
    k_cache_input,
    v_cache_input,
    mask_input,
    cosines_input,
    sines_input,
    q_gamma_input,
    k_gamma_input,
    inputs
  };

  /// Where a head's vector lies in a tensor, in elements.
  struct Strides {
    std::int64_t start = 0, batch = 0, head = 0, token = 0;

    bool operator==(const Strides&) const = default;
  };

  /// The kernels' Geometry, field for field.
  struct Geometry {
    Strides q, k, v, output, rotation, mask;
    std::int64_t mask_key_stride = 0;
    std::int32_t queries = 0;
    /// Only without a cache.
    std::int32_t keys = 0;
    float scale = 1;
    std::int32_t unused = 0;

    bool operator==(const Geometry&) const = default;
  };

  std::int64_t batch = 0, heads = 0, kv_heads = 0, head_dim = 0, value_dim = 0;
  Geometry geometry = {};
  /// f16 or f32 with a cache.
  std::optional<DataType> cache_type = {};
  std::int64_t rotary_dim = 0;
  std::optional<float> q_epsilon = {}, k_epsilon = {};
  bool causal = false;
  /// 0 for none.
  std::int64_t window = 0;
  /// `mask_input` marks padded keys, or else is a tensor of `mask_type`.
  bool padding = false;
  std::optional<DataType> mask_type = {};

  bool operator==(const Attention&) const = default;
};

KernelList<Attention> kernels(const Attention&);
std::string tuning_key(const Attention& attention);

/// The bytes of a cache of `rows` rows in all: the elements, then for f16 the scales.
inline std::int64_t cache_bytes(DataType type, std::int64_t rows, std::int64_t dim) {
  return type == DataType::f16 ? rows * (2 * dim + 4) : rows * 4 * dim;
}

}  // namespace nibble::selector
