// oneDNN's convolutions are fast only on channels in blocks, so x, the residual and y are reordered around each one.
#include <algorithm>

#include "graph/onednn/engine.hpp"

namespace nibble::onednn {
namespace {

using selector::WindowAxis;
using enum selector::Convolution::Input;

constexpr auto f32 = dnnl::memory::data_type::f32;

/// A tensor as we hold it, and as oneDNN likes.
struct Operand {
  Layout plain, any;
};

Shape along(const selector::Window& window, std::int64_t WindowAxis::*field, Shape first = {}) {
  for (const WindowAxis& axis : window) first.push_back(axis.*field);
  return first;
}

Operand operand(const Shape& shape, const Shape& strides) {
  return {{shape, f32, strides}, {shape, f32, dnnl::memory::format_tag::any}};
}

Operand dense(const Shape& shape) { return operand(shape, selector::dense_view(shape).strides); }

Operand filters_of(const selector::Convolution& c) {
  Shape shape = along(c.window, &WindowAxis::size, {c.groups, c.output_channels, c.input_channels});
  Shape strides = selector::dense_view(shape).strides;
  if (c.transposed) strides[1] = std::exchange(strides[2], strides[2] * c.output_channels);
  if (c.groups == 1) shape.erase(shape.begin()), strides.erase(strides.begin());
  return operand(shape, strides);
}

dnnl::primitive_attr attributes_of(const selector::Convolution& c) {
  using enum dnnl::algorithm;
  struct Activation {
    dnnl::algorithm algorithm;
    float alpha = 0, beta = 0;
  };
  constexpr std::array<Activation, selector::convolution_activations.size()> activations{
      {{eltwise_relu},
       {eltwise_logistic},
       {eltwise_tanh},
       {eltwise_swish, 1},
       {eltwise_gelu_erf},
       {eltwise_gelu_tanh},
       {eltwise_hardswish, 1.0F / 6, 0.5F}}};
  dnnl::post_ops after;
  if (c.residual) after.append_sum();
  if (c.activation != nullptr) {
    const auto* const name = std::ranges::find(selector::convolution_activations, c.activation->name);
    const auto [algorithm, alpha, beta] =
        activations.at(static_cast<std::size_t>(name - selector::convolution_activations.begin()));
#if DNNL_VERSION_MAJOR >= 3
    after.append_eltwise(algorithm, alpha, beta);
#else
    after.append_eltwise(1, algorithm, alpha, beta);
#endif
  }
  dnnl::primitive_attr attributes = with_own_scratchpad();
  attributes.set_post_ops(after);
  return attributes;
}

template <class Primitive>
dnnl::primitive_desc choose(const selector::Convolution& c, const dnnl::engine& engine, dnnl::algorithm algorithm,
                            const auto&... layouts) {
  constexpr auto kind = dnnl::prop_kind::forward_inference;
  Shape gaps = along(c.window, &WindowAxis::dilation);
  for (std::int64_t& gap : gaps) --gap;
  const Shape strides = along(c.window, &WindowAxis::stride);
  const Shape before = along(c.window, &WindowAxis::before);
  const Shape after = along(c.window, &WindowAxis::after);
#if DNNL_VERSION_MAJOR >= 3
  return typename Primitive::primitive_desc(engine, kind, algorithm, layouts..., strides, gaps, before, after,
                                            attributes_of(c));
#else
  return typename Primitive::primitive_desc({kind, algorithm, layouts..., strides, gaps, before, after},
                                            attributes_of(c), engine);
#endif
}

/// Copies between two layouts of one tensor.
class Reorder {
 public:
  Reorder(const dnnl::engine& engine, const Layout& from, const Layout& to)
      : from_(from), to_(to), primitive_({engine, from, engine, to}) {}

  void operator()(const Loan& loan, std::size_t from, std::size_t to) const {
    primitive_.execute(loan.stream(), {{DNNL_ARG_FROM, loan.memory(from, from_)}, {DNNL_ARG_TO, loan.memory(to, to_)}});
  }

 private:
  Layout from_, to_;
  dnnl::reorder primitive_;
};

}  // namespace

Call prepare(const selector::Convolution& convolution, const Context& context) {
  const selector::Convolution& c = convolution;
  const dnnl::engine& engine = context.engine;
  const Operand x = dense(along(c.window, &WindowAxis::in, {c.images, c.groups * c.input_channels}));
  const Operand y = dense(along(c.window, &WindowAxis::out, {c.images, c.groups * c.output_channels}));
  const Operand filters = filters_of(c);
  const Layout bias = c.bias ? dense({c.groups * c.output_channels}).plain : Layout();
  const dnnl::primitive_desc chosen =
      c.transposed ? choose<dnnl::deconvolution_forward>(c, engine, dnnl::algorithm::deconvolution_direct, x.any,
                                                         filters.any, bias, y.any)
                   : choose<dnnl::convolution_forward>(c, engine, dnnl::algorithm::convolution_direct, x.any,
                                                       filters.any, bias, y.any);
  const Layout own_x = chosen.src_desc(0);
  const Layout own_y = chosen.dst_desc(0);
  const Layout own_filters = chosen.weights_desc(0);
  const Layout scratchpad = chosen.scratchpad_desc();
  const std::array workspace{context.reserve(0, scratchpad.get_size()), context.reserve(1, own_x.get_size()),
                             context.reserve(2, own_y.get_size())};
  const Reorder bring_x(engine, x.plain, own_x);
  const Reorder bring_filters(engine, filters.plain, own_filters);
  const Reorder bring_residual(engine, y.plain, own_y);
  const Reorder return_y(engine, own_y, y.plain);

  return [=, primitive = dnnl::primitive(chosen), constant = c.constant_filters](ocl::Queue& queue, Buffers buffers) {
    const auto rearrange = [&] {
      ocl::Buffer copy = context.runtime.allocate(own_filters.get_size());
      Loan loan(context.engine, queue, {buffers[filters_input], &copy}, 1);
      bring_filters(loan, 0, 1);
      loan.end();
      // Other queues will read it.
      queue.finish();
      return copy;
    };
    const ocl::Buffer ready = constant ? rearranged(*buffers[filters_input], own_filters, rearrange) : rearrange();
    enum : std::uint8_t { y_output = inputs, scratch, x_copy, y_copy };
    Loan loan(context.engine, queue,
              {buffers[x_input], &ready, buffers[bias_input], buffers[residual_input], buffers[y_output], workspace[0],
               workspace[1], workspace[2]},
              inputs);
    bring_x(loan, x_input, x_copy);
    if (buffers[residual_input] != nullptr) bring_residual(loan, residual_input, y_copy);
    primitive.execute(loan.stream(), {{DNNL_ARG_SRC, loan.memory(x_copy, own_x)},
                                      {DNNL_ARG_WEIGHTS, loan.memory(filters_input, own_filters)},
                                      {DNNL_ARG_BIAS, loan.memory(bias_input, bias)},
                                      {DNNL_ARG_DST, loan.memory(y_copy, own_y)},
                                      {DNNL_ARG_SCRATCHPAD, loan.memory(scratch, scratchpad)}});
    return_y(loan, y_copy, y_output);
    loan.end();
  };
}

}  // namespace nibble::onednn
