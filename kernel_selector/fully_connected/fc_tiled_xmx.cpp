#include <cmath>

#include "kernel_selector/fully_connected/common.hpp"
#include "kernel_selector/xmx.hpp"

namespace nibble::selector {
namespace {

using enum FullyConnected::Input;

constexpr std::int64_t step = 16;

Verdict accepts(const FullyConnected& fc, const DeviceCaps& device) {
  const WeightsFormat& weights = fc.weights;
  if (const std::string reason = xmx_refusal(device); !reason.empty()) return refuse("{}", reason);
  if (const std::string reason = osv_refusal(fc); !reason.empty()) return refuse("{}", reason);
  if (fc.precision == Precision::f32) return refuse("it narrows its operands to f16, and the precision is f32");
  if (bit_width(weights.type) > 8 && (weights.type != DataType::f16 || weights.scale_type))
    return refuse("it takes compressed and f16 weights, not {}", nibble::to_string(weights.type));
  if (weights.zero_type == DataType::f32 || !(std::abs(weights.zero) <= 255))
    return refuse("only zero points in the codes' range are sure to keep the weights within f16's");
  if (weights.group % step != 0)
    return refuse("K ({}) and the group size ({}) must be multiples of 16", weights.k, weights.group);
  return accept(fc.rows == dynamic || fc.rows > few_rows ? Priority::specialised : Priority::tuned);
}

std::int64_t span(const FullyConnected& fc) { return std::gcd<std::int64_t>(fc.weights.group, 128); }

std::vector<Knobs> variants(const FullyConnected& fc, const DeviceCaps& device) {
  const std::int64_t most_slices = std::min(most_xmx_subgroups(device), power_of_two_below(fc.weights.k / span(fc)));
  std::vector<Knobs> all;
  for (const std::int64_t octets : {2, 4, 8}) {
    for (std::int64_t slices = 1; slices <= most_slices; slices *= 2)
      all.push_back({{"octets", octets}, {"slices", slices}});
  }
  // Dequantizing a step takes about as long as multiplying 32 rows by it, so a sub-group takes all the rows it can.
  const std::int64_t rows = std::clamp<std::int64_t>(power_of_two_above(fc.rows), 16, 64);
  const std::int64_t tiles = ceil_div(fc.rows, rows) * ceil_div(fc.weights.n, 2 * device.xmx);
  const std::int64_t threads = device.compute_units * (rows > 32 ? 4 : 8);
  return with_default(
      {{"octets", rows / 8}, {"slices", std::min(power_of_two_above(ceil_div(threads, tiles)), most_slices)}}, all);
}

Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  const std::int64_t rows = 8 * knobs.at("octets");
  const std::int64_t subgroups = most_xmx_subgroups(device);
  Plan plan;
  const Arg operand = plan.add_scratch(2 * round_up(fc.rows, rows) * fc.weights.k);
  const Arg factors = plan.add_scratch(4 * fc.rows);

  Launch prepare = fc_launch("fc_xmx_operand", fc, device, Tier::subgroups, plain_group_size(device));
  prepare.groups[0] = fc.rows;
  prepare.args = {Arg::input(x_input), Arg::input(gamma_input), Arg::input(experts_input), operand, factors,
                  Arg::int32(fc.rows)};

  Launch product = fc_launch("fc_xmx", fc, xmx_view(device), Tier::subgroups, subgroups * device.xmx);
  product.defines.integer("FRAGMENTS", rows / 8).integer("SLICES", knobs.at("slices")).integer("SPAN", span(fc));
  use_xmx(product, device, 2 * rows);
  product.groups = {ceil_div(fc.rows, rows), ceil_div(fc.weights.n, 2 * device.xmx * subgroups / knobs.at("slices")),
                    1};
  product.args = {operand,
                  factors,
                  Arg::input(weights_input),
                  Arg::input(bias_input),
                  Arg::input(residual_input),
                  Arg::input(experts_input),
                  Arg::output(),
                  Arg::int32(fc.rows),
                  Arg::value(fc.weights.scale_type ? weight_scale(fc) : 1.0F)};
  plan.items = {prepare, product};
  return plan;
}

}  // namespace

extern const Kernel<FullyConnected> fc_tiled_xmx{"fc_tiled_xmx", accepts, plan, variants, 1.5e-3};

}  // namespace nibble::selector
