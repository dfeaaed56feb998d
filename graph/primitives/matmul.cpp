#include "graph/primitives/matmul.hpp"

#include "graph/primitives/shapes.hpp"
#include "kernel_selector/matmul/matmul.hpp"

namespace nibble::graph {
namespace {

/// An operand as a batch of `lines` lines of `depth` terms each.
struct Side {
  Shape batch;
  std::int64_t lines, depth;
  std::int64_t line_step, depth_step;
};

Side side(const Shape& shape, bool depth_last) {
  if (shape.empty()) fail("an operand is a scalar");
  if (shape.size() == 1) return {{}, 1, shape[0], shape[0], 1};
  const std::int64_t rows = shape[shape.size() - 2];
  const std::int64_t columns = shape.back();
  const Shape batch = sizes(shape, 0, shape.size() - 2);
  return depth_last ? Side{batch, rows, columns, columns, 1} : Side{batch, columns, rows, 1, columns};
}

}  // namespace

std::optional<Shape> MatMul::output_shape(Operands in) const {
  require_type(in[1], in[0].type, "the second operand");
  const Side a = side(in[0].shape, !transpose_a);
  const Side b = side(in[1].shape, transpose_b);
  same_size(a.depth, b.depth, "the operands' inner sizes");
  Shape result = broadcast_shapes(a.batch, b.batch);
  if (in[0].rank() > 1) result.push_back(a.lines);
  if (in[1].rank() > 1) result.push_back(b.lines);
  return result;
}

selector::Selection MatMul::select(Operands in, const Shape& out, const SelectionContext& context) const {
  if (!is_concrete(*this, in, out))
    return selector::select(selector::MatMul{.type = in[0].type, .precision = context.precision}, context);
  const Side a = side(in[0].shape, !transpose_a);
  const Side b = side(in[1].shape, transpose_b);
  const Shape batch = broadcast_shapes(a.batch, b.batch);
  const auto view = [&](const Side& operand) {
    selector::View starts = selector::broadcast_view(operand.batch, batch);
    for (std::int64_t& stride : starts.strides) stride *= operand.lines * operand.depth;
    return starts;
  };
  return selector::select(selector::MatMul{in[0].type,
                                           a.lines,
                                           b.lines,
                                           a.depth,
                                           {a.line_step, a.depth_step},
                                           {b.line_step, b.depth_step},
                                           {batch, {view(a), view(b)}},
                                           context.precision},
                          context);
}

}  // namespace nibble::graph
