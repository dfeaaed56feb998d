#include "graph/primitives/layer_norm.hpp"

#include "graph/primitives/narrowing.hpp"
#include "graph/primitives/shapes.hpp"
#include "kernel_selector/layer_norm/layer_norm.hpp"

namespace nibble::graph {

std::string LayerNorm::details() const { return with_forms("", forms); }

std::vector<DataType> LayerNorm::output_types(Operands /*in*/) const { return output_types_of(forms); }

std::optional<Shape> LayerNorm::output_shape(Operands in) const {
  require_type(in[0], DataType::f32, "its input");
  const std::int64_t width = product(in[0].shape, normalise_axis(first_axis, in[0].rank()), in[0].shape.size());
  for (const Operand& row : in.subspan(1)) {
    if (row) same_size(width, element_count(row.shape), "the widths of the input and of the weights");
  }
  return in[0].shape;
}

selector::Selection LayerNorm::select(Operands in, const Shape& out, const SelectionContext& context) const {
  const std::size_t axis = normalise_axis(first_axis, in[0].rank());
  const selector::WideMatrix matrix{product(out, 0, axis), product(out, axis, out.size())};
  selector::Selection selection = selector::select(
      selector::LayerNorm{matrix.rows, matrix.width, epsilon, bool(in[1]), bool(in[2]), forms}, context);
  adapt_to_forms(selection, "layer_norm_mma", forms, matrix, matrix, context.device);
  return selection;
}

std::int64_t LayerNorm::traffic(Operands in, const Shape& out) const {
  return Primitive::traffic(in, out) - traffic_saved(forms, in, out);
}

}  // namespace nibble::graph
