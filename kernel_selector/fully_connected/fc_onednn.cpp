#include <cmath>

#include "kernel_selector/fully_connected/common.hpp"
#include "kernel_selector/library.hpp"
#include "kernel_selector/rms_norm/rms_norm.hpp"
#include "kernel_selector/weights/embedding.hpp"

namespace nibble::selector {
namespace {

using enum FullyConnected::Input;
using enum DataType;

/// On a GPU the whole matrix is expanded to f32 for each product.
constexpr std::int64_t most_expanded_bytes = 256 << 20;

/// With fewer rows, expanding the weights takes longer than our own kernels do.
constexpr std::int64_t least_rows = 32;

Verdict accepts(const FullyConnected& fc, const DeviceCaps& device) {
  if (!device.onednn) return refuse("{}", no_library);
  if (const std::string reason = osv_refusal(fc); !device.gpu && !reason.empty()) return refuse("{}", reason);
  if (device.gpu && 4 * fc.weights.n * fc.weights.k > std::min(most_expanded_bytes, device.max_allocation))
    return refuse("the weights would take {} bytes as f32", 4 * fc.weights.n * fc.weights.k);
  const bool pays = fc.rows >= least_rows && (!device.gpu || !fc.weights.scale_type);
  return accept(pays ? Priority::specialised : Priority::general);
}

Verdict accepts_in_integers(const FullyConnected& fc, const DeviceCaps& device) {
  // With fewer weights, rounding x and handing over the buffers take most of the time.
  constexpr std::int64_t least_weights = 1 << 18;
  constexpr std::int64_t least_narrowed_rows = 12;
  const WeightsFormat& weights = fc.weights;
  if (device.gpu) return refuse("it is written for a CPU's vector registers");
  if (Verdict verdict = accepts(fc, device); !verdict) return verdict;
  if (fc.precision == Precision::f32) return refuse("it rounds its input to 16 bits, and the precision is f32");
  if ((weights.type != u4 && weights.type != i4) || !weights.scale_type)
    return refuse("it takes 4-bit integers with scales, not {}", nibble::to_string(weights.type));
  if (weights.zero_type == f32 || weights.zero != std::round(weights.zero) || weights.zero < 0 || weights.zero > 255)
    return refuse("it needs integer zero points in the codes' range");
  if (weights.group % 16 != 0)
    return refuse("K ({}) and the group size ({}) must be multiples of 16", weights.k, weights.group);
  const bool pays = fc.rows >= least_narrowed_rows && weights.n * weights.k >= least_weights;
  return accept(pays ? Priority::specialised : Priority::general);
}

/// Adds another primitive's one launch, on other buffers, and returns its result.
template <class Params>
Arg add_step(Plan& plan, const Params& params, const DeviceCaps& device, std::array<Arg, 3> inputs,
             std::int64_t floats) {
  Arg result = plan.add_scratch(4 * floats);
  for (Arg& arg : plan.add(select(params, {device}).plan().launches().front()).args) {
    if (arg.kind == Arg::Kind::input) {
      arg = inputs.at(arg.index);
    } else if (arg.kind == Arg::Kind::output) {
      arg = arg.index == 0 ? result : Arg::none();
    }
  }
  return result;
}

Launch finish(const FullyConnected& fc, const DeviceCaps& device, const Arg& sums) {
  const std::int64_t run = streaming_run(device);
  Launch launch = fc_launch("fc_finish", fc, device, Tier::portable, plain_group_size(device));
  launch.defines.integer("RUN", run);
  launch.cover(fc.rows * ceil_div(fc.epilogue.gated ? fc.weights.n / 2 : fc.weights.n, run));
  launch.args = {fc.epilogue.gated ? sums : Arg::none(), Arg::input(bias_input), Arg::input(residual_input),
                 Arg::output(), Arg::int32(fc.rows)};
  return launch;
}

template <bool narrows>
Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& /*knobs*/) {
  const std::int64_t n = fc.weights.n;
  const std::int64_t k = fc.weights.k;
  Plan plan;
  Arg x = Arg::input(x_input);
  if (fc.prologue.norm_epsilon)
    x = add_step(plan, RmsNorm{f32, f32, fc.rows, k, *fc.prologue.norm_epsilon}, device, {x, Arg::input(gamma_input)},
                 fc.rows * k);
  const Arg sums = fc.epilogue.gated ? plan.add_scratch(4 * fc.rows * n) : Arg::output();

  FullyConnected rest = fc;
  if (device.gpu) {
    const Arg matrix = add_step(plan, Embedding{fc.weights, i32, n}, device, {Arg::input(weights_input)}, n * k);
    plan.items.emplace_back(library_call({MatMul{f32, fc.rows, n, k, {k, 1}, {k, 1}}}, {x, matrix, sums}));
  } else {
    rest.epilogue.bias = false;
    rest.epilogue.residual = fc.epilogue.residual && (fc.epilogue.activation != nullptr || fc.epilogue.gated);
    plan.items.emplace_back(library_call({WeightsProduct{fc.weights, fc.rows, narrows}},
                                         {x, Arg::input(weights_input), Arg::input(bias_input),
                                          rest.epilogue.residual ? Arg::none() : Arg::input(residual_input), sums}));
  }
  if (!rest.epilogue.is_empty()) plan.add(finish(rest, device, sums));
  return plan;
}

}  // namespace

extern const Kernel<FullyConnected> fc_onednn{"fc_onednn", accepts, plan<false>, nullptr, 1.3e-5};
extern const Kernel<FullyConnected> fc_tiled_int16{"fc_tiled_int16", accepts_in_integers, plan<true>, nullptr, 8e-5};

}  // namespace nibble::selector
