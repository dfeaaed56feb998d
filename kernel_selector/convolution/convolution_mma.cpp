#include <algorithm>

#include "base/arithmetic.hpp"
#include "kernel_selector/convolution/convolution.hpp"
#include "kernel_selector/dense/product.hpp"

namespace nibble::selector {
namespace {

using enum Convolution::Input;

std::int64_t rows_of(const Convolution& convolution, std::int64_t WindowAxis::*side) {
  return convolution.images * volume(convolution.window, side);
}

Verdict accepts(const Convolution& convolution, const DeviceCaps& device) {
  if (const std::string reason = narrow_refusal(device, convolution.precision); !reason.empty())
    return refuse("{}", reason);
  if (convolution.transposed) return refuse("it is transposed");
  if (convolution.output_channels != dynamic && convolution.output_channels < 8)
    return refuse("groups of {} output channels would leave its tiles empty", convolution.output_channels);
  if (convolution.window.empty()) return accept(Priority::tuned);
  const std::int64_t inputs = rows_of(convolution, &WindowAxis::in);
  if (inputs == 0 || convolution.input_channels == 0) return refuse("its windows hold nothing but padding");
  if (std::max(inputs, rows_of(convolution, &WindowAxis::out)) > 1 << 30)
    return refuse("the images have more than 2^30 positions");
  return accept(Priority::tuned);
}

bool is_pointwise(const Window& window) {
  return std::ranges::all_of(window, [](const WindowAxis& axis) {
    return axis.size == 1 && axis.stride == 1 && axis.before == 0 && axis.in == axis.out;
  });
}

std::int64_t im2col_row_pieces(const Convolution& convolution) {
  return convolution.groups *
         ceil_div(convolution.input_channels * volume(convolution.window, &WindowAxis::size), piece_terms);
}

/// A chunk of the implicit GEMM is one tap, so few channels leave it mostly padding. Then the windows are written out.
bool uses_im2col(const Convolution& convolution, const DeviceCaps& device) {
  double padded_image = static_cast<double>(convolution.input_channels);
  for (const WindowAxis& axis : convolution.window)
    padded_image *= static_cast<double>(axis.in + std::abs(axis.before) + axis.reach());
  const std::int64_t pieces = im2col_row_pieces(convolution) * rows_of(convolution, &WindowAxis::out);
  return !convolution.forms.narrow_input && volume(convolution.window, &WindowAxis::size) > 1 &&
         2 * convolution.input_channels < piece_terms && padded_image < 0x1p30 &&
         narrow_bytes(pieces) <= device.global_memory / 64;
}

DenseProduct product_of(const Convolution& convolution, const DeviceCaps& device) {
  DenseProduct product{rows_of(convolution, &WindowAxis::out), convolution.output_channels, convolution.input_channels,
                       convolution.groups};
  if (uses_im2col(convolution, device)) {
    product.terms *= volume(convolution.window, &WindowAxis::size);
  } else if (!is_pointwise(convolution.window)) {
    product.window = convolution.window;
    product.left_rows = rows_of(convolution, &WindowAxis::in);
  }
  product.positions = volume(convolution.window, &WindowAxis::out);
  if (convolution.bias) product.bias = Arg::input(bias_input);
  if (convolution.residual) product.residual = Arg::input(residual_input);
  product.activation = convolution.activation;
  product.forms = convolution.forms;
  return product;
}

std::vector<Knobs> variants(const Convolution& convolution, const DeviceCaps& device) {
  return product_variants(product_of(convolution, device), device);
}

Arg add_im2col(Plan& plan, const Convolution& convolution, const DeviceCaps& device) {
  const std::int64_t rows = rows_of(convolution, &WindowAxis::out);
  Arg windows = plan.add_scratch(narrow_bytes(im2col_row_pieces(convolution) * rows));
  Launch launch("im2col_mma", device, Tier::ptx, device.max_group_size >= 256 ? 256 : 128);
  launch.groups[0] = im2col_row_pieces(convolution) * ceil_div(4 * rows, launch.group_size);
  launch.args = {Arg::input(x_input),
                 windows,
                 bind_window(launch, convolution.window),
                 Arg::int32(rows),
                 Arg::int32(convolution.groups),
                 Arg::int32(convolution.input_channels)};
  plan.add(std::move(launch));
  return windows;
}

Arg add_left_operand(Plan& plan, const Convolution& convolution, const DeviceCaps& device) {
  if (convolution.forms.narrow_input) return Arg::input(x_input);
  if (uses_im2col(convolution, device)) return add_im2col(plan, convolution, device);
  const std::int64_t plane = volume(convolution.window, &WindowAxis::in);
  const std::int64_t group = convolution.input_channels * plane;
  const WideRows rows{{{convolution.groups}, {{0, {group}}}},
                      {{convolution.images, plane}, {{0, {convolution.groups * group, 1}}}},
                      convolution.input_channels,
                      plane};
  return add_narrowing(plan, rows, Arg::input(x_input), device);
}

Plan plan(const Convolution& convolution, const DeviceCaps& device, const Knobs& knobs) {
  const DenseProduct product = product_of(convolution, device);
  const std::int64_t terms = product.terms * product.taps();
  const Arg filters = Arg::input(filters_input);
  Plan plan;
  const Arg left = add_left_operand(plan, convolution, device);
  const RightOperand right =
      convolution.packed_filters
          ? add_right_operand(plan, *convolution.packed_filters, filters, device)
          : add_right_operand(plan, product, {{product.products}, {{0, {product.columns * terms}}}}, terms, 1, filters,
                              device);
  add_product(plan, product, left, right, knobs, device);
  return plan;
}

}  // namespace

extern const Kernel<Convolution> convolution_mma{"convolution_mma", accepts, plan, variants, narrow_tolerance};

}  // namespace nibble::selector
