#include "graph/primitives/rotation_tables.hpp"

#include "graph/primitives/shapes.hpp"
#include "kernel_selector/rotation/rotation_tables.hpp"

namespace nibble::graph {

std::optional<Shape> RotationTables::output_shape(Operands in) const {
  return Shape{in[0].shape[0], 1, in[0].shape[2], copies * in[1].shape[1]};
}

selector::Selection RotationTables::select(Operands in, const Shape& out, const SelectionContext& context) const {
  return selector::select(selector::RotationTables{in[0].type, product(out, 0, 3), in[1].shape[1], copies, factor},
                          context);
}

}  // namespace nibble::graph
