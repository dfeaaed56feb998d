#include <set>

#include "kernel_selector/fully_connected/fc_wgmma_tile.hpp"
#include "kernel_selector/stream_k.hpp"

namespace nibble::selector {
namespace {

using namespace wgmma;

/// The rows that a tile can have. Each is a program to build.
constexpr std::array<std::int64_t, 7> tile_rows{8, 16, 32, 48, 64, 96, 128};
/// Up to tiles of this size the product prepares its own operand. Beyond, a launch of many small work-groups is faster.
constexpr std::int64_t most_rows_in_one_launch = 64;

struct Setting {
  Tile tile;
  Ring ring;
  StreamK shares;
};

std::int64_t slots(const DeviceCaps& device) {
  constexpr std::int64_t row_counters = 2;
  return std::min(device.compute_units, (max_counters - row_counters) / (4 * most_warpgroups));
}

Setting setting_for(const FullyConnected& fc, const DeviceCaps& device, Tile tile, std::int64_t splits) {
  const Ring ring = ring_for(fc.weights, device, tile);
  const std::int64_t tiles = ceil_div(fc.rows, tile.rows) * ceil_div(fc.weights.n, tile.outputs());
  return {tile, ring, share_tiles(tiles, ceil_div(fc.weights.k, ring.chunk()), slots(device), splits)};
}

/// The clock cycles of the busiest compute unit, less what all choices have in common.
double cycles(const FullyConnected& fc, const DeviceCaps& device, const Setting& setting) {
  const auto& [tile, ring, shares] = setting;
  const double busy = real(shares.tiles * shares.chunks) / real(shares.longest_share());
  const double chunk = chunk_cycles(fc.weights, device, tile, ring, busy, 1 / real(ceil_div(fc.rows, tile.rows)));
  const std::int64_t handovers = shares.shared_tiles == 0 ? 0 : shares.runs_cross_tiles() ? 2 : 1;
  return real(shares.longest_share()) * chunk + real(handovers) * handover_cycles(tile) +
         adding_cycles(tile, handovers == 0 ? 0 : shares.most_segments()) + real(shares.waves()) * storing_cycles(tile);
}

/// The tiles worth trying. They are few, so that a new row count seldom needs a new program.
std::vector<Tile> tiles_for(const FullyConnected& fc, const DeviceCaps& device) {
  const std::int64_t largest = tile_rows.back();
  const std::int64_t fitting = *std::ranges::lower_bound(tile_rows, std::min(fc.rows, largest));
  std::vector<Tile> tiles;
  for (const std::int64_t size : tile_rows) {
    const bool cuts_finer = size >= 64 && size < fitting && fc.rows <= 2 * largest;
    if (size != fitting && !cuts_finer) continue;
    const std::int64_t most = warpgroups_that_fit(fc.weights, device, size);
    // With many rows, loading the operand for just 64 outputs takes longer than multiplying it.
    for (std::int64_t warpgroups = std::min<std::int64_t>(most, fc.rows > 64 ? 2 : 1); warpgroups <= most; ++warpgroups)
      tiles.push_back({size, warpgroups});
  }
  return tiles;
}

Verdict accepts(const FullyConnected& fc, const DeviceCaps& device) {
  if (const std::string reason = wgmma_refusal(fc, device); !reason.empty()) return refuse("{}", reason);
  return accept(Priority::tuned);
}

std::vector<Knobs> variants(const FullyConnected& fc, const DeviceCaps& device) {
  constexpr std::int64_t most_splits = 16;
  std::multimap<double, Knobs> by_cycles;
  for (const Tile tile : tiles_for(fc, device)) {
    std::set<std::int64_t> sharers;
    const auto add = [&](std::int64_t splits) {
      const Setting setting = setting_for(fc, device, tile, splits);
      if (!sharers.insert(setting.shares.sharers).second) return;
      by_cycles.emplace(cycles(fc, device, setting),
                        Knobs{{"rows", tile.rows}, {"warpgroups", tile.warpgroups}, {"splits", splits}});
    };
    for (std::int64_t splits = 1; splits <= most_splits; ++splits) add(splits);
    add(even_runs);
  }
  return best_of(by_cycles);
}

Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  using enum FullyConnected::Input;
  const auto [tile, ring, shares] =
      setting_for(fc, device, {knobs.at("rows"), knobs.at("warpgroups")}, knobs.at("splits"));
  const bool prepares = tile.rows <= most_rows_in_one_launch;

  Plan plan;
  std::vector<Arg> args = add_operand(plan, fc.weights, ring, round_up(fc.rows, tile.rows));
  args.insert(args.begin(), {Arg::input(x_input), Arg::input(gamma_input)});
  if (!prepares) {
    Launch& operand = plan.add(operand_launch("fc_tiled_wgmma_operand", fc, device, tile, ring));
    operand.groups[0] = fc.rows;
    operand.args = args;
  }

  Launch product = product_launch("fc_tiled_wgmma", fc, device, tile, ring);
  product.defines.boolean("PREPARES", prepares);
  product.args = args;
  product.args.insert(product.args.end(),
                      {Arg::input(weights_input), Arg::input(bias_input), Arg::input(residual_input), Arg::output(),
                       Arg::int32(fc.rows), Arg::value(weight_scale(fc))});
  add_stream_k(plan, product, shares, tile.sum_bytes());
  // Compute units that get no tile can still prepare rows.
  if (prepares) product.groups[0] = std::max(shares.groups, std::min(fc.rows, slots(device)));
  plan.add(product);
  return plan;
}

}  // namespace

extern const Kernel<FullyConnected> fc_tiled_wgmma{"fc_tiled_wgmma", accepts, plan, variants, 1e-3};

}  // namespace nibble::selector
