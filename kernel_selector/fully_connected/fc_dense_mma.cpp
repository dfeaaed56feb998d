#include "kernel_selector/dense/product.hpp"
#include "kernel_selector/fully_connected/common.hpp"
#include "kernel_selector/layer_norm/layer_norm.hpp"

namespace nibble::selector {
namespace {

using enum FullyConnected::Input;

Verdict accepts(const FullyConnected& fc, const DeviceCaps& device) {
  const WeightsFormat& weights = fc.weights;
  if (const std::string reason = narrow_refusal(device, fc.precision); !reason.empty()) return refuse("{}", reason);
  if (!is_floating(weights.type))
    return refuse("it takes floating-point weights, not {}", nibble::to_string(weights.type));
  if (fc.epilogue.clamp) return refuse("it does not clamp a gate");
  if (fc.rows > 1 << 30) return refuse("there are more than 2^30 rows");
  if (fc.prologue.norm_epsilon && weights.k % 4 != 0)
    return refuse("with a norm it needs K to be a multiple of 4, not {}", weights.k);
  if (!is_right_operand(weights) && 2 * weights.n * weights.k > device.global_memory / 64)
    return refuse("an f16 copy of the weights would take more than 1/64 of the device's memory");
  const bool is_gemv = fc.rows != dynamic && fc.rows <= few_rows && !fc.forms.narrow_input;
  return accept(is_gemv ? Priority::general : Priority::tuned);
}

DenseProduct product_of(const FullyConnected& fc) {
  DenseProduct product{fc.rows, fc.weights.n, fc.weights.k};
  if (fc.epilogue.bias) product.bias = Arg::input(bias_input);
  if (fc.epilogue.residual) product.residual = Arg::input(residual_input);
  product.activation = fc.epilogue.activation;
  product.gated = fc.epilogue.gated;
  product.forms = fc.forms;
  return product;
}

std::vector<Knobs> variants(const FullyConnected& fc, const DeviceCaps& device) {
  return product_variants(product_of(fc), device);
}

Arg add_left_operand(Plan& plan, const FullyConnected& fc, const DeviceCaps& device) {
  if (fc.forms.narrow_input) return Arg::input(x_input);
  const WideRows rows = WideMatrix{fc.rows, fc.weights.k}.as_rows();
  if (!fc.prologue.norm_epsilon) return add_narrowing(plan, rows, Arg::input(x_input), device);
  const Forms narrow_only{.wide_output = false, .narrow_output = true};
  plan.add(
      norm_rows_launch({fc.rows, fc.weights.k, *fc.prologue.norm_epsilon, true, false, narrow_only}, false, device));
  Arg left = plan.add_scratch(narrow_bytes(rows.pieces()));
  redirect(plan, Arg::input(2), Arg::none());
  redirect(plan, Arg::input(1), Arg::input(gamma_input));
  redirect(plan, Arg::output(), left);
  return left;
}

Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  Plan plan;
  const Arg left = add_left_operand(plan, fc, device);
  const RightOperand right = add_right_operand(plan, fc.weights, Arg::input(weights_input), device);
  add_product(plan, product_of(fc), left, right, knobs, device);
  return plan;
}

}  // namespace

extern const Kernel<FullyConnected> fc_dense_mma{"fc_dense_mma", accepts, plan, variants, narrow_tolerance};

}  // namespace nibble::selector
