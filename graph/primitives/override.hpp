#pragma once

#include "graph/primitive.hpp"

namespace nibble::graph {

/// Inputs: a tensor; booleans that are broadcast to it; and a tensor of the same shape, whose elements it takes where
/// those hold. While that last one is empty, the first passes through without a launch.
struct Override final : Primitive {
  std::string_view name() const override { return "override"; }
  std::optional<Shape> output_shape(Operands in) const override { return in[0].shape; }
  bool is_view(Operands in, const Shape& /*out*/) const override {
    // Where no inference is at hand, a preset input has a value but no shape.
    return element_count(in[2].value ? in[2].value.get_shape() : in[2].shape) == 0;
  }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;
};

}  // namespace nibble::graph
