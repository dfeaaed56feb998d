#include "graph/primitives/convolution.hpp"

#include "base/text.hpp"
#include "graph/primitives/narrowing.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/weights.hpp"
#include "kernel_selector/eltwise/eltwise.hpp"
#include "kernel_selector/weights/embedding.hpp"

namespace nibble::graph {

namespace {

using enum selector::Convolution::Input;
using selector::Arg;

/// The kernel that reads packed filters and narrow tensors itself.
constexpr std::string_view dense_kernel = "convolution_mma";

selector::Convolution describe(const Convolution& convolution, Operands in) {
  for (const Operand& operand : in.first(2)) require_type(operand, DataType::f32, "the input and the filters");
  const Shape& x = in[x_input].shape;
  const Shape stored = convolution.packed_filters.value_or(in[filters_input].shape);
  const Shape filters = joined(Shape(convolution.grouped ? 0 : 1, 1), stored);
  const Shape spatial = spatial_sizes(x);
  if (filters.size() != x.size() + 1) fail("filters {} do not fit the input {}", to_string(stored), to_string(x));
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
  if (convolution.packed_filters) result.packed_filters = weights_of(in[filters_input]).format;
  return result;
}

Shape own_shape(const selector::Convolution& convolution) {
  return window_output({convolution.images, element_count({convolution.groups, convolution.output_channels})},
                       convolution.window);
}

/// The residual may turn out to be broadcast, or to broadcast the convolution. Then a second kernel adds it.
void add_residual_apart(selector::Selection& selection, const selector::Eltwise& addition,
                        const selector::DeviceCaps& device) {
  const selector::Launch add = selector::select(addition, {device}).plan().launches().front();
  const auto bytes = static_cast<std::int64_t>(byte_size(DataType::f32, addition.shapes[0]));
  change_plans(selection, "", [=](selector::Plan& plan) {
    const Arg sums = plan.add_scratch(bytes);
    redirect(plan, Arg::output(), sums);
    redirect(plan, Arg::input(residual_input), Arg::none());
    std::vector<Arg>& args = plan.add(add).args;
    args[0] = sums;
    args[1] = Arg::input(residual_input);
  });
}

/// The other kernels get the filters as f32.
void unpack_filters(selector::Selection& selection, const selector::WeightsFormat& filters,
                    const selector::DeviceCaps& device) {
  change_plans(selection, dense_kernel, [filters, &device](selector::Plan& plan) {
    selector::Launch unpack =
        selector::select(selector::Embedding{filters, DataType::i32, filters.n}, {device}).plan().launches().front();
    const Arg wide = plan.add_scratch(4 * filters.n * filters.k);
    redirect(plan, Arg::input(filters_input), wide);
    unpack.args = {Arg::input(filters_input), Arg::none(), wide, unpack.args.back()};
    plan.items.insert(plan.items.begin(), unpack);
  });
}

selector::WideMatrix by_positions(const Shape& shape) {
  const std::int64_t positions = product(shape, 2, shape.size());
  return {element_count({shape[0], positions}), shape[1], positions};
}

}  // namespace

std::string Convolution::details() const {
  std::vector<std::string> parts;
  if (transposed) parts.emplace_back("transposed");
  if (activation != nullptr) parts.emplace_back(activation->name);
  return with_forms(join(parts), forms);
}

std::vector<DataType> Convolution::output_types(Operands /*in*/) const { return output_types_of(forms); }

std::optional<Shape> Convolution::output_shape(Operands in) const {
  return broadcast_shapes(own_shape(describe(*this, in)), in[residual_input].shape);
}

selector::Selection Convolution::select(Operands in, const Shape& out, const SelectionContext& context) const {
  selector::Convolution params = describe(*this, in);
  const Shape own = own_shape(params);
  const bool concrete = is_concrete(*this, in, out);
  if (!concrete) params.window.clear();
  params.precision = context.precision;
  const bool adds_apart = concrete && in[residual_input] && in[residual_input].shape != own;
  if (!adds_apart) {
    params.residual = bool(in[residual_input]);
    params.activation = activation;
    params.forms = forms;
  }
  selector::Selection selection = selector::select(params, context);
  if (params.packed_filters) unpack_filters(selection, *params.packed_filters, context.device);
  if (adds_apart) {
    selector::Eltwise addition{{DataType::f32, DataType::f32},
                               {own, in[residual_input].shape},
                               {{&selector::operation("Add"), {0, 1}, DataType::f32}},
                               out};
    if (activation != nullptr) addition.steps.push_back({activation, {2}, DataType::f32});
    add_residual_apart(selection, addition, context.device);
  }
  adapt_to_forms(selection, adds_apart ? "" : dense_kernel, forms, by_positions(in[x_input].shape), by_positions(out),
                 context.device);
  return selection;
}

std::int64_t Convolution::traffic(Operands in, const Shape& out) const {
  return Primitive::traffic(in, out) - traffic_saved(forms, in, out) -
         (packed_filters ? 2 * element_count(*packed_filters) : 0);
}

}  // namespace nibble::graph
