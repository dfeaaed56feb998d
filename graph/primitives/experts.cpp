#include "graph/primitives/experts.hpp"

#include "graph/primitives/shapes.hpp"
#include "kernel_selector/experts/experts.hpp"

namespace nibble::graph {

using enum selector::ExpertCombine::Input;

selector::Selection ExpertRouting::select(Operands in, const Shape& out, const SelectionContext& context) const {
  return selector::select(selector::ExpertRouting{out[0], in[0].shape[1], top_k, renormalise, factors}, context);
}

std::optional<Shape> ExpertCombine::output_shape(Operands in) const {
  const Shape& rows = in[rows_input].shape;
  const Shape& weights = in[weights_input].shape;
  if (!is_floating(in[rows_input].type) || rows.size() != 3 || weights.size() != 2) {
    fail("it takes floating-point rows of three axes and weights of two, not {} {} and {}",
         to_string(in[rows_input].type), to_string(rows), to_string(weights));
  }
  require_type(in[weights_input], DataType::f32, "the weights");
  if (weights[1] == 0 || weights[1] > 256) fail("a token takes 1 to 256 experts, not {}", weights[1]);
  if (!by_expert) same_size(rows[1], weights[1], "the experts a token of the rows and of the weights");
  if (by_expert && rows[0] == 0) fail("the rows hold no expert");
  if (const Operand& experts = in[experts_input]) {
    require_type(experts, DataType::i32, "the experts");
    same_size(experts.rank(), 2, "the ranks of the experts and of the weights");
    for (const std::size_t i : {0, 1})
      same_size(experts.shape[i], weights[i], "the sizes of the experts and of the weights");
  } else if (by_expert) {
    fail("rows [experts, tokens, width] need the experts' numbers");
  }
  Shape result{same_size(rows[by_expert ? 1 : 0], weights[0], "the tokens of the rows and of the weights"), rows[2]};
  if (shared) {
    same_size(element_count(in[shared_input].shape), element_count(result),
              "the sizes of the shared rows and of the sum");
    same_size(element_count(in[gate_input].shape), result[0], "the tokens of the gates and of the sum");
  }
  if (!in[residual_input]) return result;
  same_size(element_count(in[residual_input].shape), element_count(result), "the sizes of the residual and of the sum");
  return in[residual_input].shape;
}

selector::Selection ExpertCombine::select(Operands in, const Shape& /*out*/, const SelectionContext& context) const {
  const Shape& rows = in[rows_input].shape;
  const Shape& weights = in[weights_input].shape;
  return selector::select(
      selector::ExpertCombine{in[rows_input].type, weights[0], weights[1], rows[2], by_expert ? rows[0] : 0,
                              bool(in[experts_input]), bool(in[residual_input]), shared},
      context);
}

std::int64_t ExpertCombine::traffic(Operands in, const Shape& out) const {
  const std::int64_t rows = in[weights_input].shape[1] + (in[residual_input] ? 2 : 1) + (shared ? 1 : 0);
  return rows * static_cast<std::int64_t>(byte_size(in[rows_input].type, out));
}

}  // namespace nibble::graph
