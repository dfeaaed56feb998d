#pragma once

#include "graph/primitive.hpp"

namespace nibble::graph {

/// Inputs: positions [batch, 1, tokens], and frequencies [1, count, 1]. Outputs: RoPE's cosines and sines, times
/// `factor`, [batch, 1, tokens, copies * count].
struct RotationTables final : Primitive {
  RotationTables(std::int64_t copies, float factor) : copies(copies), factor(factor) {}
  std::string_view name() const override { return "rotation_tables"; }
  std::vector<DataType> output_types(Operands /*in*/) const override { return {DataType::f32, DataType::f32}; }
  std::optional<Shape> output_shape(Operands in) const override;
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;

  std::int64_t copies;
  float factor;
};

}  // namespace nibble::graph
