#pragma once

#include "graph/primitive.hpp"
#include "graph/primitives/sliding.hpp"
#include "kernel_selector/convolution/convolution.hpp"

namespace nibble::graph {

/// A convolution or its transpose, with what is fused after it. Its inputs are those of selector::Convolution, the
/// absent ones empty, and then optionally the transpose's output sizes. With `grouped`, the filters' first axis is the
/// groups.
struct Convolution final : Primitive {
  using enum selector::Convolution::Input;
  static constexpr std::size_t sizes_input = inputs;

  Convolution(Sliding sliding, bool grouped, bool transposed)
      : sliding(std::move(sliding)), grouped(grouped), transposed(transposed) {}
  std::string_view name() const override { return "convolution"; }
  std::string details() const override;
  std::string_view fused_role(std::size_t input) const override {
    return input == bias_input ? "bias" : input == residual_input ? "residual" : "";
  }
  std::vector<DataType> output_types(Operands in) const override;
  std::optional<Shape> output_shape(Operands in) const override;
  Use use_of(std::size_t input) const override { return input == sizes_input ? Use::host_value : Use::data; }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;
  std::int64_t traffic(Operands in, const Shape& out) const override;

  Sliding sliding;
  bool grouped, transposed;
  Shape output_padding;
  const selector::Operation* activation = nullptr;
  /// The filters' shape, if they are Weights with a row for each output channel.
  std::optional<Shape> packed_filters;
  selector::Forms forms;
};

}  // namespace nibble::graph
