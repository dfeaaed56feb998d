#include "graph/primitives/picking_eltwise.hpp"

#include "graph/primitives/shapes.hpp"

namespace nibble::graph {

std::vector<Operand> PickingEltwise::picked(Operands in) const {
  std::vector<Operand> operands(in.begin(), in.end());
  for (const selector::PickedInput& pick : picks) {
    Shape& shape = operands[pick.input].shape;
    same_size(shape.at(pick.axis), pick.size, "the sizes of a gathered axis at loading and now");
    shape.erase(shape.begin() + static_cast<std::ptrdiff_t>(pick.axis));
  }
  return operands;
}

selector::Selection PickingEltwise::select(Operands in, const Shape& out, const SelectionContext& context) const {
  selector::Eltwise params = expression.describe(picked(in), out);
  params.picks = picks;
  return selector::select(params, context);
}

}  // namespace nibble::graph
