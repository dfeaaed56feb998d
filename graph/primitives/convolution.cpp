#include "graph/primitives/convolution.hpp"

#include "base/text.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/sources.hpp"
#include "kernel_selector/eltwise/eltwise.hpp"

namespace nibble::graph {

namespace {

using enum selector::Convolution::Input;

selector::Convolution describe(const Convolution& convolution, Operands in) {
  for (const Operand& operand : in.first(2)) require_type(operand, DataType::f32, "the input and the filters");
  const Shape& x = in[x_input].shape;
  const Shape filters = joined(Shape(convolution.grouped ? 0 : 1, 1), in[filters_input].shape);
  const Shape spatial = spatial_sizes(x);
  if (filters.size() != x.size() + 1)
    fail("filters {} do not fit the input {}", to_string(in[filters_input].shape), to_string(x));
  selector::Convolution result{x[0], filters[0], filters[convolution.transposed ? 1 : 2],
                               filters[convolution.transposed ? 2 : 1]};
  same_size(x[1], element_count({result.groups, result.input_channels}),
            "the channels of the input and of the filters");
  const Shape taps = sizes(filters, 3, filters.size());
  if (std::max(element_count(joined({result.input_channels}, taps)), result.output_channels) > 1 << 30)
    fail("filters {} are beyond the limit of 2^30", to_string(filters));

  std::optional<Shape> out;
  if (const Operand& given = in[Convolution::sizes_input])
    out = as_sizes(given.partial_integers().value_or(Shape(spatial.size(), unknown)));
  result.window = convolution.transposed
                      ? convolution.sliding.transposed_window(spatial, taps, convolution.output_padding, out)
                      : convolution.sliding.window(spatial, taps);
  result.transposed = convolution.transposed;
  result.bias = bool(in[bias_input]);
  result.constant_filters = dynamic_cast<const Constant*>(in[filters_input].producer) != nullptr;
  return result;
}

Shape own_shape(const selector::Convolution& convolution) {
  return window_output({convolution.images, element_count({convolution.groups, convolution.output_channels})},
                       convolution.window);
}

/// The residual may turn out to be broadcast, or to broadcast the convolution. Then a second kernel adds it.
void add_residual_apart(selector::Selection& selection, const selector::Eltwise& addition,
                        const selector::DeviceCaps& device) {
  using selector::Arg;
  const selector::Launch add = selector::select(addition, {device}).plan().launches().front();
  const auto bytes = static_cast<std::int64_t>(byte_size(DataType::f32, addition.shapes[0]));
  for (selector::Candidate& candidate : selection.candidates) {
    if (!candidate.plan) continue;
    candidate.plan = [=, inner = candidate.plan](const selector::Knobs& knobs) {
      selector::Plan plan = inner(knobs);
      const Arg sums = args_of(plan.items.back())[inputs] = plan.add_scratch(bytes);
      args_of(plan.items.back())[residual_input] = Arg::none();
      std::vector<Arg>& args = plan.add(add).args;
      args[0] = sums;
      args[1] = Arg::input(residual_input);
      return plan;
    };
  }
}

}  // namespace

std::string Convolution::details() const {
  std::vector<std::string> parts;
  if (transposed) parts.emplace_back("transposed");
  if (activation != nullptr) parts.emplace_back(activation->name);
  return join(parts);
}

std::optional<Shape> Convolution::output_shape(Operands in) const {
  return broadcast_shapes(own_shape(describe(*this, in)), in[residual_input].shape);
}

selector::Selection Convolution::select(Operands in, const Shape& out, const SelectionContext& context) const {
  selector::Convolution params = describe(*this, in);
  const Shape own = own_shape(params);
  const bool concrete = is_concrete(*this, in, out);
  if (!concrete) params.window.clear();
  if (!concrete || !in[residual_input] || in[residual_input].shape == own) {
    params.residual = bool(in[residual_input]);
    params.activation = activation;
    return selector::select(params, context);
  }
  selector::Eltwise addition{{DataType::f32, DataType::f32},
                             {own, in[residual_input].shape},
                             {{&selector::operation("Add"), {0, 1}, DataType::f32}},
                             out};
  if (activation != nullptr) addition.steps.push_back({activation, {2}, DataType::f32});
  selector::Selection selection = selector::select(params, context);
  add_residual_apart(selection, addition, context.device);
  return selection;
}

}  // namespace nibble::graph
