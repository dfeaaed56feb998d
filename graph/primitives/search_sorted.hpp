#pragma once

#include "graph/primitive.hpp"

namespace nibble::graph {

/// For each value, how many bounds lie below it. Inputs: the bounds, sorted along their last axis, and the values. One
/// list of bounds serves all values; several go with the values' rows. The two may differ in type.
struct SearchSorted final : Primitive {
  SearchSorted(bool counts_equal, DataType index_type) : counts_equal(counts_equal), index_type(index_type) {}
  std::string_view name() const override { return "search_sorted"; }
  std::vector<DataType> output_types(Operands /*in*/) const override { return {index_type}; }
  std::optional<Shape> output_shape(Operands in) const override;
  bool runs_on_host() const override { return true; }
  void evaluate(Operands in, Tensor& out) const override;
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;

  /// A bound that equals the value counts too.
  bool counts_equal;
  DataType index_type;
};

}  // namespace nibble::graph
