#pragma once

#include <optional>

#include "kernel_selector/attention/kv_format.hpp"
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
    /// f32 [heads]: for each head the score of one more key, whose value is 0.
    sinks_input,
    step_input,
    /// `decoding`, `prompts` and `looks_ahead`, which only the host reads.
    sizes_input,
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
    /// Set by the plan: the first sequence of the step that a launch serves.
    std::int32_t first_sequence = 0;
    /// Also set by the plan: the sequences of one query, and the work-groups of a KV head that run at once.
    std::int32_t decoding = 0, slots = 0;

    bool operator==(const Geometry&) const = default;
  };

  std::int64_t batch = 0, heads = 0, kv_heads = 0, head_dim = 0, value_dim = 0;
  Geometry geometry = {};
  /// That of its KvFormat, if it has a cache.
  std::optional<DataType> cache_type = {};
  std::int64_t rotary_dim = 0;
  std::optional<float> q_epsilon = {}, k_epsilon = {};
  bool causal = false;
  /// 0 for none.
  std::int64_t window = 0;
  /// The step may mark keys as padding.
  bool padding = false;
  /// Of `mask_input`, if there is one.
  std::optional<DataType> mask_type = {};
  /// Which of a sequence's page tables it reads.
  std::int64_t page_group = 0;
  /// The step lists `decoding` sequences of at most one row, and then up to `prompts` of any length. If both are 0,
  /// each entry of the batch is one sequence.
  std::int64_t decoding = 0, prompts = 0;
  bool sinks = false;
  /// A score s becomes soft_cap * tanh(s / soft_cap) before the mask. 0 for none.
  float soft_cap = 0;
  /// Of an RMSNorm of the new values, which has no weight.
  std::optional<float> v_epsilon = {};
  /// Each element of the output is multiplied by the sigmoid of a gate, which lies so far after that of the query.
  std::optional<std::int64_t> gate_offset = {};
  /// The step may have prompts whose queries see all their new keys, in spite of `causal` and `window`.
  bool looks_ahead = false;

  bool operator==(const Attention&) const = default;
};

KernelList<Attention> kernels(const Attention&);
std::string tuning_key(const Attention& attention);

}  // namespace nibble::selector
