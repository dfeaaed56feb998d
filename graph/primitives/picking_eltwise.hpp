#pragma once

#include "graph/primitives/eltwise.hpp"

namespace nibble::graph {

/// An Eltwise that reads some operands where they lie in larger inputs, as x[:, :, 3] does. The persistent decoder's
/// stages read only whole tensors, so it joins no region.
struct PickingEltwise final : Primitive {
  PickingEltwise(Eltwise expression, std::vector<selector::PickedInput> picks)
      : expression(std::move(expression)), picks(std::move(picks)) {}

  std::string_view name() const override { return expression.name(); }
  std::string details() const override { return expression.details() + ", gathered in place"; }
  std::vector<DataType> output_types(Operands in) const override { return expression.output_types(in); }
  std::optional<Shape> output_shape(Operands in) const override { return expression.output_shape(picked(in)); }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;
  std::int64_t traffic(Operands in, const Shape& out) const override { return expression.traffic(picked(in), out); }

  Eltwise expression;
  std::vector<selector::PickedInput> picks;

 private:
  std::vector<Operand> picked(Operands in) const;
};

}  // namespace nibble::graph
