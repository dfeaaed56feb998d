#pragma once

#include "graph/primitive.hpp"
#include "kernel_selector/attention/attention.hpp"

namespace nibble::graph {

/// IR's ScaledDotProductAttention. Inputs: q, k and v as [batch..., tokens, dim], two empty places, the optional mask
/// (so that they lie as in selector::Attention), the optional scale, and in their place there the optional sinks.
struct Attention final : Primitive {
  static constexpr std::size_t mask_input = selector::Attention::mask_input;
  static constexpr std::size_t scale_input = mask_input + 1;
  static constexpr std::size_t sinks_input = selector::Attention::sinks_input;

  explicit Attention(bool causal) : causal(causal) {}
  std::string_view name() const override { return "attention"; }
  std::optional<Shape> output_shape(Operands in) const override;
  Use use_of(std::size_t input) const override { return input == scale_input ? Use::host_value : Use::data; }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;

  bool causal;
};

/// One layer's attention over its KV caches, which it appends to. Its inputs are those of selector::Attention.
///
/// q, k and v are [batch, tokens, width], with their heads side by side from a first column on, so all three may be one
/// tensor. The rotation is [batch or 1, 1, tokens, rotary_dim]. The output is [batch, tokens, heads, dim].
struct CachedAttention final : Primitive {
  using enum selector::Attention::Input;

  /// Takes all but the batch size and, of the geometry, all but the scale, the first columns and any distance between
  /// heads from the operands.
  explicit CachedAttention(const selector::Attention& fixed) : fixed(fixed) {}
  std::string_view name() const override { return "cached_attention"; }
  Needs needs() const override { return {.appends = true}; }
  std::string details() const override;
  std::optional<Shape> output_shape(Operands in) const override;
  Use use_of(std::size_t input) const override { return input == sizes_input ? Use::host_value : Use::data; }
  bool takes_rows(std::size_t input) const override { return input <= v_input; }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;
  std::int64_t traffic(Operands in, const Shape& out) const override;

  selector::Attention fixed;
};

}  // namespace nibble::graph
