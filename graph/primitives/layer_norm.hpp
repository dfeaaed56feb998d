#pragma once

#include "graph/primitive.hpp"
#include "kernel_selector/dense/forms.hpp"

namespace nibble::graph {

/// Gives a mean of 0 and a variance of 1 over the axes from `first_axis` on. Inputs: x, and optionally a factor and an
/// addend that are as large as those axes.
struct LayerNorm final : Primitive {
  LayerNorm(std::int64_t first_axis, float epsilon) : first_axis(first_axis), epsilon(epsilon) {}
  std::string_view name() const override { return "layer_norm"; }
  std::string details() const override;
  std::vector<DataType> output_types(Operands in) const override;
  std::optional<Shape> output_shape(Operands in) const override;
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;
  std::int64_t traffic(Operands in, const Shape& out) const override;

  std::int64_t first_axis;
  float epsilon;
  selector::Forms forms;
};

}  // namespace nibble::graph
