#pragma once

#include "graph/primitive.hpp"
#include "kernel_selector/rms_norm/rms_norm.hpp"

namespace nibble::graph {

/// RMSNorm over the last axis. Its inputs are those of selector::RmsNorm, with weights as wide as that axis.
/// With Residual::before the second output is the sum.
struct RmsNorm final : Primitive {
  using Residual = selector::RmsNorm::Residual;

  explicit RmsNorm(float epsilon, Residual residual = Residual::none) : epsilon(epsilon), residual(residual) {}
  std::string_view name() const override { return "rms_norm"; }
  std::string details() const override;
  std::vector<DataType> output_types(Operands in) const override;
  std::optional<Shape> output_shape(Operands in) const override;
  bool takes_rows(std::size_t input) const override { return input != 1 && is_simple(); }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;

  /// The persistent decoder has a stage for no other.
  bool is_simple() const { return factor == 1 && !inner_epsilons; }

  float epsilon;
  Residual residual;
  float factor = 1;
  std::optional<std::array<float, 2>> inner_epsilons = {};
};

}  // namespace nibble::graph
