#include "graph/primitives/reduce.hpp"

#include "graph/primitives/shapes.hpp"
#include "kernel_selector/eltwise/operations.hpp"
#include "kernel_selector/reduce/reduce.hpp"
#include "kernel_selector/softmax/softmax.hpp"
#include "kernel_selector/walk.hpp"

namespace nibble::graph {
namespace {

Shape reduced_shape(const Shape& shape, const std::vector<bool>& reduced, bool keep_dims) {
  Shape result;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (!reduced[axis] || keep_dims) result.push_back(reduced[axis] ? 1 : shape[axis]);
  }
  return result;
}

/// What the reduction of no elements gives.
void set_identity(Reduction reduction, Tensor& out, std::size_t i) {
  const DataType type = out.get_element_type();
  if (reduction != Reduction::max && reduction != Reduction::min)
    return out.set_integer(i, reduction == Reduction::product ? 1 : 0);
  const bool lowest = reduction == Reduction::max;
  if (is_floating(type)) return out.set_float(i, (lowest ? -1 : 1) * std::numeric_limits<double>::infinity());
  if (!is_signed_integer(type)) return out.set_integer(i, lowest ? 0 : -1);
  const std::int64_t highest = std::numeric_limits<std::int64_t>::max() >> (64 - bit_width(type));
  out.set_integer(i, lowest ? -highest - 1 : highest);
}

}  // namespace

std::string Reduce::details() const {
  return std::array{"sum", "mean", "product", "max", "min"}.at(static_cast<std::size_t>(reduction));
}

std::optional<Shape> Reduce::output_shape(Operands in) const {
  const auto axes = in[1].integers();
  if (!axes) return keep_dims ? std::optional(Shape(in[0].shape.size(), dynamic)) : std::nullopt;
  return reduced_shape(in[0].shape, axis_mask(*axes, in[0].rank()), keep_dims);
}

void Reduce::evaluate(Operands in, Tensor& out) const {
  const Tensor& x = in[0].value;
  const bool floats = is_floating(in[0].type);
  const auto& combine = selector::operation(
      std::array{"Add", "Add", "Multiply", "Maximum", "Minimum"}.at(static_cast<std::size_t>(reduction)));
  const DataType type = in[0].type;
  Tensor wide(floats ? DataType::f64 : type == DataType::u64 ? type : DataType::i64, out.get_shape());
  for (std::size_t i = 0; i < out.get_size(); ++i) set_identity(reduction, x.get_size() > 0 ? wide : out, i);
  if (x.get_size() == 0 && reduction != Reduction::mean) return;

  const Shape kept = reduced_shape(in[0].shape, axis_mask(*in[1].integers(), in[0].rank()), true);
  std::size_t next = 0;
  selector::Walk{in[0].shape, {selector::broadcast_view(kept, in[0].shape)}}.for_each([&](const auto& at) {
    const auto i = static_cast<std::size_t>(at[0]);
    if (floats) return wide.set_float(i, combine.on_floats(wide.get_float(i), x.get_float(next++), 0));
    wide.set_integer(i, combine.on(type)(wide.get_integer(i), x.get_integer(next++), 0));
  });
  const auto divisor = static_cast<std::int64_t>(reduction == Reduction::mean ? x.get_size() / out.get_size() : 1);
  const auto divide = selector::operation("TruncatingDivide").on(type);
  for (std::size_t i = 0; i < out.get_size(); ++i) {
    if (floats) out.set_float(i, wide.get_float(i) / static_cast<double>(divisor));
    if (!floats) out.set_integer(i, divide(wide.get_integer(i), divisor, 0));
  }
}

selector::Selection Reduce::select(Operands in, const Shape& out, const SelectionContext& context) const {
  selector::Reduce params{reduction, in[0].type, {dynamic}, {true}};
  if (is_concrete(*this, in, out))
    params = {reduction, in[0].type, in[0].shape, axis_mask(*in[1].integers(), in[0].rank())};
  return selector::select(params, context);
}

std::optional<Shape> TopK::output_shape(Operands in) const {
  Shape result = in[0].shape;
  std::int64_t& size = result[normalise_axis(axis, in[0].rank())];
  const std::int64_t k = as_sizes({single_integer(in[1], "k")})[0];
  if (index_type == DataType::i32 && size > std::numeric_limits<std::int32_t>::max())
    fail("i32 cannot hold positions up to {}", size);
  size = size == dynamic || k == dynamic ? dynamic : std::min(k, size);
  return result;
}

selector::Selection TopK::select(Operands in, const Shape& out, const SelectionContext& context) const {
  const Shape& shape = in[0].shape;
  const std::size_t along = normalise_axis(axis, in[0].rank());
  if (out[along] == 1) {
    const Reduction reduction = largest ? Reduction::argmax : Reduction::argmin;
    return selector::select(selector::Reduce{reduction, in[0].type, shape, axis_mask({axis}, in[0].rank()), index_type},
                            context);
  }
  return selector::select(selector::TopK{largest, in[0].type, index_type, product(shape, 0, along), shape[along],
                                         product(shape, along + 1, shape.size()), out[along], by_position},
                          context);
}

std::optional<Shape> Softmax::output_shape(Operands in) const {
  require_type(in[0], DataType::f32, "its input");
  normalise_axis(axis, in[0].rank());
  return in[0].shape;
}

selector::Selection Softmax::select(Operands in, const Shape& out, const SelectionContext& context) const {
  const std::size_t along = normalise_axis(axis, in[0].rank());
  return selector::select(selector::Softmax{product(out, 0, along), out[along], product(out, along + 1, out.size())},
                          context);
}

}  // namespace nibble::graph
