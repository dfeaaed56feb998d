#include "graph/primitives/fully_connected.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "graph/primitives/narrowing.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/spread.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {
namespace {

std::int64_t row_count(const Shape& out) { return out.empty() ? dynamic : product(out, 0, out.size() - 1); }

/// A product's forced kernel is also meant for products by expert, whose list has only some.
void check_forced(const selector::Selection& selection, const selector::Context& context) {
  const auto all = kernels(selector::FullyConnected{});
  const auto last = std::find_if(context.forced.rbegin(), context.forced.rend(), [&](const std::string& name) {
    return name == "reference" || std::ranges::any_of(all, [&](const auto* kernel) { return kernel->name == name; });
  });
  if (last != context.forced.rend() && *last != "reference" && *last != selection.winner().kernel)
    fail("the forced kernel {} cannot serve it: each row has its own matrix", *last);
}

}  // namespace

std::string FullyConnected::details() const {
  std::vector<std::string> parts;
  if (norm_epsilon) parts.emplace_back("RMSNorm");
  if (activation != nullptr) parts.push_back((gated ? "gated " : "") + std::string(activation->name));
  if (clamp) parts.push_back(fmt::format("clamped at {}", clamp->limit));
  return with_forms(join(parts), forms);
}

std::vector<DataType> FullyConnected::output_types(Operands /*in*/) const { return output_types_of(forms); }

std::optional<Shape> FullyConnected::output_shape(Operands in) const {
  const selector::WeightsFormat& weights = weights_of(in[weights_input]).format;
  Shape result = in[x_input].shape;
  if (result.empty()) fail("its input is a scalar");
  same_size(result.back(), weights.k, "the widths of the input and of the weights");
  if (in[experts_input]) {
    result = joined(in[experts_input].shape, {0});
    same_size(result[0], in[x_input].shape[0], "the tokens of the input and of the routing");
  } else if (weights.experts > 0) {
    same_size(result[0], weights.experts, "the batches of the input and of the weights");
  }
  result.back() = gated ? weights.n / 2 : weights.n;
  if (in[residual_input]) result = broadcast_shapes(result, in[residual_input].shape);
  if (row_count(result) > std::numeric_limits<std::int32_t>::max() / 2)
    fail("{} rows are beyond the limit of 2^30", row_count(result));
  return result;
}

selector::FullyConnected FullyConnected::describe(Operands in, std::int64_t rows, Precision precision) const {
  const Weights& weights = weights_of(in[weights_input]);
  const selector::Epilogue epilogue{bool(in[bias_input]), activation, gated, bool(in[residual_input]), clamp};
  return {weights.format, rows, precision, {norm_epsilon}, epilogue, weights.largest_scale};
}

selector::ExpertProduct FullyConnected::describe_by_expert(Operands in, std::int64_t rows, Precision precision) const {
  const Operand& experts = in[experts_input];
  if (!experts) return {describe(in, 1, precision), rows};
  return {describe(in, 1, precision), rows, in[x_input].rank() == 3 ? 1 : experts.shape.back(), experts.shape.back()};
}

selector::Selection FullyConnected::select(Operands in, const Shape& out, const SelectionContext& context) const {
  const Shape& x = in[x_input].shape;
  // A residual may turn out to broadcast the rows, which only a wide input can follow.
  const bool keeps_rows = row_count(x) == row_count(out);
  selector::FullyConnected params = describe(in, row_count(out), context.precision);
  if (keeps_rows) params.forms = forms;
  selector::Selection selection =
      weights_of(in[weights_input]).format.experts > 0
          ? selector::select(describe_by_expert(in, row_count(out), context.precision), context)
          : selector::select(params, context);
  check_forced(selection, context);
  if (in[residual_input]) {
    spread_input(selection, in, residual_input, out, context);
    spread_input(selection, in, x_input, joined(sizes(out, 0, out.size() - 1), {in[x_input].shape.back()}), context);
  }
  adapt_to_forms(selection, keeps_rows ? "fc_dense_mma" : "", forms, {row_count(x), x.back()},
                 {row_count(out), out.back()}, context.device);
  return selection;
}

std::int64_t FullyConnected::traffic(Operands in, const Shape& out) const {
  const selector::WeightsFormat& weights = weights_of(in[weights_input]).format;
  const std::int64_t matrices = std::clamp<std::int64_t>(weights.experts, 1, std::max<std::int64_t>(1, row_count(out)));
  return Primitive::traffic(in, out) - 4 * element_count(in[weights_input].shape) + matrices * weights.payload_bytes() -
         traffic_saved(forms, in, out);
}

}  // namespace nibble::graph
