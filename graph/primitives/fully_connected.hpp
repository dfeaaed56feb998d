#pragma once

#include "graph/primitive.hpp"
#include "kernel_selector/experts/expert_product.hpp"

namespace nibble::graph {

/// x times the transpose of a Weights node, with what is fused before and after. Its inputs are those of
/// selector::FullyConnected, the absent ones empty.
///
/// With a stack of matrices it is a selector::ExpertProduct, and x is [experts, rows, K]. With chosen experts [tokens,
/// k], x is [tokens, K] or [tokens, k, K] and the output [tokens, k, N]. The bias is then [experts * N].
struct FullyConnected final : Primitive {
  using enum selector::FullyConnected::Input;

  std::string_view name() const override { return "fully_connected"; }
  std::string details() const override;
  std::string_view fused_role(std::size_t input) const override {
    return input == bias_input ? "bias" : input == residual_input ? "residual" : "";
  }
  std::vector<DataType> output_types(Operands in) const override;
  std::optional<Shape> output_shape(Operands in) const override;
  bool takes_rows(std::size_t input) const override { return input == x_input || input >= residual_input; }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;
  std::int64_t traffic(Operands in, const Shape& out) const override;

  selector::FullyConnected describe(Operands in, std::int64_t rows, Precision precision) const;
  /// With a stack of matrices.
  selector::ExpertProduct describe_by_expert(Operands in, std::int64_t rows, Precision precision) const;

  std::optional<float> norm_epsilon;
  const selector::Operation* activation = nullptr;
  bool gated = false;
  std::optional<selector::GateClamp> clamp;
  selector::Forms forms;
};

}  // namespace nibble::graph
