#include "kernel_selector/fully_connected/common.hpp"
#include "kernel_selector/stream_k.hpp"

namespace nibble::selector {
namespace {

Verdict accepts(const FullyConnected& fc, const DeviceCaps& device) {
  if (const std::string reason = dequantize_refusal(fc, device); !reason.empty()) return refuse("{}", reason);
  return accept(Priority::tuned);
}

std::vector<Knobs> variants(const FullyConnected& fc, const DeviceCaps& device) {
  const std::int64_t together = fc.weights.tile() / 16;
  const std::int64_t most_tiles = fc.weights.expert_stride() / 16;
  const auto knobs = [](std::int64_t warps, std::int64_t tiles, std::int64_t octets) {
    return Knobs{{"warps", warps}, {"tiles", tiles}, {"octets", octets}};
  };
  std::vector<Knobs> all;
  for (const std::int64_t warps : {2, 4, 8}) {
    for (const auto& [tiles, octets] : {std::pair{1, 8}, {1, 16}, {2, 4}, {2, 8}, {2, 16}, {4, 4}, {4, 8}}) {
      if (tiles % together == 0 && tiles <= most_tiles && 32 * warps <= device.max_group_size)
        all.push_back(knobs(warps, tiles, octets));
    }
  }
  const bool wide = fc.weights.n >= 128 * device.compute_units;
  return with_default(knobs(4, std::clamp<std::int64_t>(wide ? 4 : 2, together, most_tiles), 8), all);
}

/// A work-group takes one segment. Tiles are split while there are too few to hide each other's waits.
StreamK shares_for(const DeviceCaps& device, std::int64_t tiles, std::int64_t blocks, std::int64_t warps,
                   std::int64_t octets) {
  constexpr std::int64_t least_blocks = 6;
  // Fewer sums leave registers for more warps.
  const std::int64_t warps_per_unit = octets <= 4 ? 16 : 8;
  const std::int64_t slots = std::min(warps_per_unit * device.compute_units, max_counters) / warps;
  return share_tiles(tiles, blocks, std::max(slots, tiles), std::max<std::int64_t>(1, blocks / least_blocks));
}

Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  using enum FullyConnected::Input;
  const std::int64_t octets = std::min(knobs.at("octets"), std::max<std::int64_t>(2, power_of_two_above(fc.rows) / 8));
  const std::int64_t rows = round_up(fc.rows, 8 * octets);
  Plan plan;
  const Arg operand = plan.add_scratch(2 * rows * fc.weights.columns());
  const Arg factors = plan.add_scratch(4 * rows);

  Launch prepare = fc_launch("fc_tiled_mma_operand", fc, device, Tier::ptx, plain_group_size(device) < 256 ? 64 : 256);
  prepare.groups[0] = rows;
  prepare.args = {Arg::input(x_input), Arg::input(gamma_input), Arg::input(experts_input), operand, factors,
                  Arg::int32(fc.rows)};

  Launch product = fc_launch("fc_tiled_mma", fc, device, Tier::ptx, 32 * knobs.at("warps"));
  product.defines.integer("TILES", knobs.at("tiles")).integer("OCTETS", octets).integer("SPAN", fc.weights.span(64));
  product.defines.integer("STAGES", std::clamp<std::int64_t>(device.local_memory / (1024 * octets), 2, 4));
  product.args = {operand,
                  factors,
                  Arg::input(weights_input),
                  Arg::input(bias_input),
                  Arg::input(residual_input),
                  Arg::input(experts_input),
                  Arg::output(),
                  Arg::int32(fc.rows),
                  Arg::value(weight_scale(fc))};
  const std::int64_t outputs = 16 * knobs.at("warps") * knobs.at("tiles");
  const std::int64_t tiles = rows / (8 * octets) * ceil_div(fc.weights.expert_stride(), outputs);
  add_stream_k(plan, product, shares_for(device, tiles, fc.weights.columns() / 64, knobs.at("warps"), octets),
               4 * outputs * 8 * octets);
  plan.items = {prepare, product};
  return plan;
}

}  // namespace

extern const Kernel<FullyConnected> fc_tiled_mma{"fc_tiled_mma", accepts, plan, variants, 1e-3};

}  // namespace nibble::selector
