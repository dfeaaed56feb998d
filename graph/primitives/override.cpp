#include "graph/primitives/override.hpp"

#include "graph/primitives/shapes.hpp"
#include "kernel_selector/eltwise/eltwise.hpp"

namespace nibble::graph {

selector::Selection Override::select(Operands in, const Shape& out, const SelectionContext& context) const {
  check_broadcasts_to(in[1].shape, out, "the marks");
  check_broadcasts_to(in[2].shape, out, "the given elements");
  const selector::Step choice{&selector::operation("Select"), {1, 2, 0}, in[0].type};
  return selector::select(
      selector::Eltwise{{in[0].type, in[1].type, in[2].type}, {in[0].shape, in[1].shape, in[2].shape}, {choice}, out},
      context);
}

}  // namespace nibble::graph
