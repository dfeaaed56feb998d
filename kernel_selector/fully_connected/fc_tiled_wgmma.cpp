#include <set>

#include "kernel_selector/fully_connected/common.hpp"
#include "kernel_selector/stream_k.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t warpgroup_size = 128;
constexpr std::int64_t most_warpgroups = 3;
/// The rows that a tile can have. Each is a program to build.
constexpr std::array<std::int64_t, 7> tile_rows{8, 16, 32, 48, 64, 96, 128};
/// Up to tiles of this size the product prepares its own operand. Beyond, a launch of many small work-groups is faster.
constexpr std::int64_t most_rows_in_one_launch = 64;

/// A work-group's tile: `rows` by 64 outputs for each of its consumer warpgroups.
struct Tile {
  std::int64_t rows, warpgroups;

  std::int64_t outputs() const { return 64 * warpgroups; }
  std::int64_t sum_bytes() const { return 4 * rows * outputs(); }
};

/// The ring in local memory, as cl_kernels/fully_connected/fc_wgmma_ring.h lays it out.
struct Ring {
  bool scales_sums;
  std::int64_t chunk_blocks, span, stages;

  std::int64_t chunk() const { return 64 * chunk_blocks; }
};

Ring ring_with(const WeightsFormat& weights, const DeviceCaps& device, Tile tile, std::int64_t chunk_blocks) {
  // Scaling the sums costs in proportion to the rows and the spans, and scaling the weights does not.
  const bool scales_sums = weights.span(128) >= std::max<std::int64_t>(64, 4 * tile.rows);
  const std::int64_t chunk = 64 * chunk_blocks;
  const std::int64_t span = weights.span(scales_sums ? std::min<std::int64_t>(chunk, 128) : chunk);
  const std::int64_t entry_bytes = bit_width(*weights.scale_type) / 8 + (weights.zero_type ? 1 : 0);

  const std::int64_t operand_bytes = 2 * tile.rows * chunk;
  const std::int64_t code_bytes = tile.outputs() * chunk * bit_width(weights.type) / 8;
  const std::int64_t table_bytes = tile.outputs() * (chunk / span) * entry_bytes;
  const std::int64_t total_bytes = scales_sums ? 4 * tile.rows * (chunk / span) : 0;
  constexpr std::int64_t mbarrier_bytes = 16;
  constexpr std::int64_t bytes_beside_ring = 256;
  constexpr std::int64_t most_stages = 8;
  const std::int64_t stages = (device.bulk_local_memory - bytes_beside_ring) /
                              (operand_bytes + code_bytes + table_bytes + total_bytes + mbarrier_bytes);
  return {scales_sums, chunk_blocks, span, std::min(stages, most_stages)};
}

/// Each chunk costs the consumers a wait, so it is as long as leaves enough stages for the loads to run ahead.
Ring ring_for(const WeightsFormat& weights, const DeviceCaps& device, Tile tile) {
  if (const Ring ring = ring_with(weights, device, tile, 4); ring.stages >= 4) return ring;
  if (const Ring ring = ring_with(weights, device, tile, 2); ring.stages >= 3) return ring;
  return ring_with(weights, device, tile, 1);
}

std::int64_t slots(const DeviceCaps& device) {
  constexpr std::int64_t row_counters = 2;
  return std::min(device.compute_units, (max_counters - row_counters) / (4 * most_warpgroups));
}

StreamK shares_for(const FullyConnected& fc, const DeviceCaps& device, Tile tile, std::int64_t splits) {
  return share_tiles(ceil_div(fc.rows, tile.rows) * ceil_div(fc.weights.n, tile.outputs()),
                     ceil_div(fc.weights.k, ring_for(fc.weights, device, tile).chunk()), slots(device), splits);
}

/// The clock cycles of the busiest compute unit, less what all choices have in common. The constants are fitted to an
/// H200's times.
double cycles(const FullyConnected& fc, const DeviceCaps& device, Tile tile, const StreamK& shares) {
  constexpr double step_latency = 32;
  constexpr double unpacking = 12;
  constexpr double per_row = 0.3;
  constexpr double handover = 2600;
  constexpr double partial_bytes_per_cycle = 50;
  constexpr double output_bytes_per_cycle = 20;
  const auto real = [](std::int64_t count) { return static_cast<double>(count); };

  const std::int64_t steps = shares.longest_share() * ring_for(fc.weights, device, tile).chunk() / 16;
  const double step = step_latency + real(tile.warpgroups) * (unpacking + per_row * real(tile.rows));
  const std::int64_t handovers = shares.shared_tiles == 0 ? 0 : shares.runs_cross_tiles() ? 2 : 1;
  const std::int64_t partials = shares.shared_tiles == 0 ? 0 : shares.most_segments();
  return real(steps) * step + real(handovers) * handover + real(partials * tile.sum_bytes()) / partial_bytes_per_cycle +
         real((shares.waves() + handovers) * tile.sum_bytes()) / output_bytes_per_cycle;
}

/// The tiles worth trying. They are few, so that a new row count seldom needs a new program.
std::vector<Tile> tiles_for(std::int64_t rows, const DeviceCaps& device) {
  const std::int64_t largest = tile_rows.back();
  const std::int64_t fitting = *std::ranges::lower_bound(tile_rows, std::min(rows, largest));
  std::vector<Tile> tiles;
  for (const std::int64_t size : tile_rows) {
    const bool cuts_finer = size >= 64 && size < fitting && rows <= 2 * largest;
    if (size != fitting && !cuts_finer) continue;
    const std::int64_t most = std::min(most_warpgroups, device.max_group_size / warpgroup_size - 1);
    // With many rows, loading the operand for just 64 outputs takes longer than multiplying it.
    for (std::int64_t warpgroups = std::min<std::int64_t>(most, rows > 64 ? 2 : 1); warpgroups <= most; ++warpgroups)
      tiles.push_back({size, warpgroups});
  }
  return tiles;
}

Verdict accepts(const FullyConnected& fc, const DeviceCaps& device) {
  if (const std::string reason = wgmma_refusal(fc, device); !reason.empty()) return refuse("{}", reason);
  return accept(Priority::tuned);
}

/// A tuned setting serves every row count whose list has it, so the list ends where the estimate gets clearly worse.
std::vector<Knobs> variants(const FullyConnected& fc, const DeviceCaps& device) {
  constexpr std::int64_t most_splits = 16;
  constexpr double worst_ratio = 1.1;
  std::multimap<double, Knobs> by_cycles;
  for (const Tile tile : tiles_for(fc.rows, device)) {
    std::set<std::int64_t> sharers;
    const auto add = [&](std::int64_t splits) {
      const StreamK shares = shares_for(fc, device, tile, splits);
      if (!sharers.insert(shares.sharers).second) return;
      by_cycles.emplace(cycles(fc, device, tile, shares),
                        Knobs{{"rows", tile.rows}, {"warpgroups", tile.warpgroups}, {"splits", splits}});
    };
    for (std::int64_t splits = 1; splits <= most_splits; ++splits) add(splits);
    add(even_runs);
  }
  std::vector<Knobs> all;
  for (const auto& [estimate, knobs] : by_cycles) {
    if (estimate <= worst_ratio * by_cycles.begin()->first) all.push_back(knobs);
  }
  return all;
}

Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  using enum FullyConnected::Input;
  const Tile tile{knobs.at("rows"), knobs.at("warpgroups")};
  const Ring ring = ring_for(fc.weights, device, tile);
  const StreamK shares = shares_for(fc, device, tile, knobs.at("splits"));
  const std::int64_t rows = round_up(fc.rows, tile.rows);
  const std::int64_t columns = shares.chunks * ring.chunk();
  const bool prepares = tile.rows <= most_rows_in_one_launch;

  Plan plan;
  const Arg blocks = plan.add_scratch(2 * rows * columns);
  const Arg factors = plan.add_scratch(4 * rows);
  const Arg totals = ring.scales_sums ? plan.add_scratch(4 * rows * columns / ring.span) : Arg::none();
  const auto launch = [&](std::string_view source, std::int64_t group_size) {
    Launch result = fc_launch(source, fc, device, Tier::ptx, group_size);
    result.defines.integer("WGMMA_N", tile.rows).integer("CHUNK_BLOCKS", ring.chunk_blocks).integer("SPAN", ring.span);
    result.defines.boolean("SCALES_SUMS", ring.scales_sums);
    result.args = {Arg::input(x_input), Arg::input(gamma_input), blocks, factors, totals};
    return result;
  };
  if (!prepares) {
    // A row of up to 20 vectors a work-item stays in registers.
    const std::int64_t items = std::clamp<std::int64_t>(power_of_two_above(columns / 16), 64, 512);
    plan.add(launch("fc_tiled_wgmma_operand", std::min(items, power_of_two_below(device.max_group_size)))).groups[0] =
        fc.rows;
  }

  const std::int64_t consumers = warpgroup_size * tile.warpgroups;
  Launch product = launch("fc_tiled_wgmma", consumers + (device.ptx_emulated ? 0 : warpgroup_size));
  product.needs_sm_90a = !device.ptx_emulated;
  product.defines.integer("WORKERS", consumers).integer("STAGES", ring.stages).boolean("PREPARES", prepares);
  product.args.insert(product.args.end(),
                      {Arg::input(weights_input), Arg::input(bias_input), Arg::input(residual_input), Arg::output(),
                       Arg::int32(fc.rows), Arg::value(weight_scale(fc))});
  add_stream_k(plan, product, shares, tile.sum_bytes());
  plan.add(product);
  return plan;
}

}  // namespace

extern const Kernel<FullyConnected> fc_tiled_wgmma{"fc_tiled_wgmma", accepts, plan, variants, 1e-3};

}  // namespace nibble::selector
