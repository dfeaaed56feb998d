#include "graph/primitives/rms_norm.hpp"

#include "base/text.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/spread.hpp"

namespace nibble::graph {

std::string RmsNorm::details() const {
  std::vector<std::string> parts;
  if (inner_epsilons) parts.emplace_back("of two norms' sum");
  if (residual != Residual::none) parts.emplace_back(residual == Residual::before ? "of the sum" : "plus the residual");
  if (factor != 1) parts.push_back(fmt::format("times {}", factor));
  return join(parts);
}

std::vector<DataType> RmsNorm::output_types(Operands in) const {
  return std::vector(residual == Residual::before ? 2 : 1, in[0].type);
}

std::optional<Shape> RmsNorm::output_shape(Operands in) const {
  Shape result = residual == Residual::none ? in[0].shape : broadcast_shapes(in[0].shape, in[2].shape);
  if (inner_epsilons) result = broadcast_shapes(result, in[4].shape);
  result.back() = same_size(result.back(), element_count(in[1].shape), "the widths of the input and of the weight");
  return result;
}

selector::Selection RmsNorm::select(Operands in, const Shape& out, const SelectionContext& context) const {
  selector::Selection selection =
      selector::select(selector::RmsNorm{in[0].type, in[1].type, product(out, 0, out.size() - 1), out.back(), epsilon,
                                         0, residual, 0, 0, factor, inner_epsilons},
                       context);
  if (residual != Residual::none) {
    for (const std::size_t input : {0, 2}) spread_input(selection, in, input, out, context);
  }
  if (inner_epsilons) spread_input(selection, in, 4, out, context);
  return selection;
}

}  // namespace nibble::graph
