#pragma once

#include "graph/primitive.hpp"
#include "kernel_selector/dense/dense_attention.hpp"

namespace nibble::graph {

/// An Attention of rank 4 that reads its heads where products left them, and gives [batch, tokens, heads, dim].
///
/// Its first inputs are those of selector::DenseAttention. Then come the scale and, for their shapes only, the
/// Attention's own q, k and v.
struct DenseAttention final : Primitive {
  using enum selector::DenseAttention::Input;
  static constexpr std::size_t scale_input = mask_input + 1;
  static constexpr std::size_t first_shape_input = scale_input + 1;

  struct Source {
    /// Set if the input has a row for each token, with the heads side by side from this one on. Otherwise it is
    /// [batch, heads, tokens, dim].
    std::optional<std::int64_t> first_head;
    bool narrow = false, repeats = false;
  };

  explicit DenseAttention(bool causal) : causal(causal) {}
  std::string_view name() const override { return "dense_attention"; }
  std::string details() const override;
  std::vector<DataType> output_types(Operands in) const override;
  std::optional<Shape> output_shape(Operands in) const override;
  Use use_of(std::size_t input) const override {
    return input < scale_input ? Use::data : input == scale_input ? Use::host_value : Use::shape;
  }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;
  std::int64_t traffic(Operands in, const Shape& out) const override;

  bool causal;
  std::array<Source, 3> sources;
  /// Of the output.
  selector::Forms forms;
};

}  // namespace nibble::graph
