#pragma once

#include "graph/primitive.hpp"

namespace nibble::graph {

/// Inputs: scores [tokens, experts], and with `factors` one for each expert's weight. Outputs: the weights and the
/// numbers of each token's best experts, [tokens, k]. The persistent decoder has no stage with factors.
struct ExpertRouting final : Primitive {
  ExpertRouting(std::int64_t top_k, bool renormalise, bool factors)
      : top_k(top_k), renormalise(renormalise), factors(factors) {}
  std::string_view name() const override { return "expert_routing"; }
  std::vector<DataType> output_types(Operands /*in*/) const override { return {DataType::f32, DataType::i32}; }
  std::optional<Shape> output_shape(Operands in) const override { return Shape{in[0].shape[0], top_k}; }
  bool takes_rows(std::size_t /*input*/) const override { return !factors; }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;

  std::int64_t top_k;
  bool renormalise, factors;
};

/// The weighted sum of each token's expert rows, [tokens, width]. Inputs: rows [tokens, k, width], or with `by_expert`
/// [experts, tokens, width]; weights [tokens, k]; optionally the experts [tokens, k]; optionally a residual.
/// With `shared` a shared expert's rows and their gates follow, for which the persistent decoder has no stage.
struct ExpertCombine final : Primitive {
  explicit ExpertCombine(bool by_expert, bool shared = false) : by_expert(by_expert), shared(shared) {}
  std::string_view name() const override { return "expert_combine"; }
  std::string details() const override { return shared ? "plus a shared expert" : ""; }
  std::optional<Shape> output_shape(Operands in) const override;
  bool takes_rows(std::size_t /*input*/) const override { return !shared; }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;
  std::int64_t traffic(Operands in, const Shape& out) const override;

  bool by_expert, shared;
};

}  // namespace nibble::graph
