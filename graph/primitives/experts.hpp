#pragma once

#include "graph/primitive.hpp"

namespace nibble::graph {

/// Input: scores [tokens, experts]. Outputs: the weights and the numbers of each token's best experts, [tokens, k].
struct ExpertRouting final : Primitive {
  ExpertRouting(std::int64_t top_k, bool renormalise) : top_k(top_k), renormalise(renormalise) {}
  std::string_view name() const override { return "expert_routing"; }
  std::vector<DataType> output_types(Operands /*in*/) const override { return {DataType::f32, DataType::i32}; }
  std::optional<Shape> output_shape(Operands in) const override { return Shape{in[0].shape[0], top_k}; }
  bool takes_rows(std::size_t /*input*/) const override { return true; }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;

  std::int64_t top_k;
  bool renormalise;
};

/// The weighted sum of each token's expert rows, [tokens, width]. Inputs: rows [tokens, k, width], or with `by_expert`
/// [experts, tokens, width]; weights [tokens, k]; optionally the experts [tokens, k]; optionally a residual.
struct ExpertCombine final : Primitive {
  explicit ExpertCombine(bool by_expert) : by_expert(by_expert) {}
  std::string_view name() const override { return "expert_combine"; }
  std::optional<Shape> output_shape(Operands in) const override;
  bool takes_rows(std::size_t /*input*/) const override { return true; }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;
  std::int64_t traffic(Operands in, const Shape& out) const override;

  bool by_expert;
};

}  // namespace nibble::graph
