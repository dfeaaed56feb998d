#include "kernel_selector/fully_connected/fc_wgmma_tile.hpp"

#include <cmath>

namespace nibble::selector::wgmma {
namespace {

constexpr std::int64_t warpgroup_size = 128;
constexpr std::int64_t most_stages = 8;

/// Scaling the sums costs in proportion to the rows and the spans, and scaling the weights does not.
bool scales_sums(const WeightsFormat& weights, std::int64_t rows) {
  return weights.span(128) >= std::max<std::int64_t>(64, 4 * rows);
}

std::int64_t weight_bytes(const WeightsFormat& weights, Tile tile, const Ring& ring) {
  const std::int64_t entry_bytes = bit_width(*weights.scale_type) / 8 + (weights.zero_type ? 1 : 0);
  const std::int64_t code_bytes = ring.chunk() * bit_width(weights.type) / 8;
  return tile.outputs() * (code_bytes + ring.chunk() / ring.span * entry_bytes);
}

std::int64_t stages_that_fit(const WeightsFormat& weights, const DeviceCaps& device, Tile tile, const Ring& ring) {
  constexpr std::int64_t mbarrier_bytes = 16;
  constexpr std::int64_t bytes_beside_ring = 256;
  const std::int64_t operand_bytes = 2 * tile.rows * ring.chunk();
  const std::int64_t total_bytes = ring.scales_sums ? 4 * tile.rows * (ring.chunk() / ring.span) : 0;
  const std::int64_t target_bytes = weights.experts > 0 ? 8 * tile.rows : 0;
  const std::int64_t stage_bytes =
      operand_bytes + weight_bytes(weights, tile, ring) + total_bytes + target_bytes + mbarrier_bytes;
  return std::min((device.bulk_local_memory - bytes_beside_ring - target_bytes) / stage_bytes, most_stages);
}

Ring ring_with(const WeightsFormat& weights, const DeviceCaps& device, Tile tile, std::int64_t chunk_blocks) {
  Ring ring{scales_sums(weights, tile.rows), chunk_blocks, 0, 0};
  ring.span = weights.span(ring.scales_sums ? std::min<std::int64_t>(ring.chunk(), 128) : ring.chunk());
  ring.stages = stages_that_fit(weights, device, tile, ring);
  return ring;
}

Launch launch_of(std::string_view source, const FullyConnected& fc, const DeviceCaps& device, Tile tile,
                 const Ring& ring, std::int64_t group_size) {
  Launch launch = fc_launch(source, fc, device, Tier::ptx, group_size);
  launch.defines.integer("WGMMA_N", tile.rows).integer("CHUNK_BLOCKS", ring.chunk_blocks).integer("SPAN", ring.span);
  launch.defines.boolean("SCALES_SUMS", ring.scales_sums);
  launch.args.clear();
  return launch;
}

}  // namespace

std::int64_t warpgroups_that_fit(const WeightsFormat& weights, const DeviceCaps& device, std::int64_t rows) {
  constexpr std::int64_t register_file = 65536;
  // The fragments of a span or of two batches of steps, a chunk's codes, and addresses.
  constexpr std::int64_t beside_sums = 64;
  const std::int64_t sums = rows / 2 * (scales_sums(weights, rows) ? 2 : 1);
  const std::int64_t items = std::min(register_file / round_up(sums + beside_sums, 8), device.max_group_size);
  return std::min(most_warpgroups, items / warpgroup_size - 1);
}

/// Each chunk costs the consumers a wait, so it is as long as leaves enough stages for the loads to run ahead.
Ring ring_for(const WeightsFormat& weights, const DeviceCaps& device, Tile tile) {
  if (const Ring ring = ring_with(weights, device, tile, 4); ring.stages >= 4) return ring;
  if (const Ring ring = ring_with(weights, device, tile, 2); ring.stages >= 3) return ring;
  return ring_with(weights, device, tile, 1);
}

double chunk_cycles(const WeightsFormat& weights, const DeviceCaps& device, Tile tile, const Ring& ring, double busy,
                    double weight_share) {
  constexpr double step_latency = 32;
  constexpr double warpgroups_that_hide_it = 2.5;
  constexpr double unpacking = 9;
  constexpr double per_row = 0.36;
  constexpr double waiting = 57;
  constexpr double memory_bytes_per_unit = 25;
  const double warpgroups = real(tile.warpgroups);
  const double step = step_latency * std::max(1.0, warpgroups / warpgroups_that_hide_it) +
                      warpgroups * (unpacking + per_row * real(tile.rows));
  const double arithmetic = 4 * real(ring.chunk_blocks) * step + warpgroups * waiting;
  const double memory = busy * weight_share * real(weight_bytes(weights, tile, ring)) /
                        (memory_bytes_per_unit * real(device.compute_units));
  // The larger of the two, and a little more where they are close, since they never overlap entirely.
  return std::sqrt(std::hypot(arithmetic * arithmetic, memory * memory));
}

double handover_cycles(Tile tile) {
  constexpr double trips_to_memory = 2400;
  return trips_to_memory + storing_cycles(tile);
}

double adding_cycles(Tile tile, std::int64_t segments) {
  constexpr double bytes_per_cycle = 46;
  return real(segments * tile.sum_bytes()) / bytes_per_cycle;
}

double storing_cycles(Tile tile) {
  constexpr double bytes_per_cycle = 11;
  return real(tile.sum_bytes()) / bytes_per_cycle;
}

std::vector<Knobs> best_of(const std::multimap<double, Knobs>& by_cycles) {
  constexpr double worst_ratio = 1.1;
  std::vector<Knobs> all;
  for (const auto& [estimate, knobs] : by_cycles) {
    if (estimate <= worst_ratio * by_cycles.begin()->first) all.push_back(knobs);
  }
  return all;
}

std::vector<Arg> add_operand(Plan& plan, const WeightsFormat& weights, const Ring& ring, std::int64_t rows) {
  const std::int64_t elements = rows * round_up(weights.k, ring.chunk());
  return {plan.add_scratch(2 * elements), plan.add_scratch(4 * rows),
          ring.scales_sums ? plan.add_scratch(4 * elements / ring.span) : Arg::none()};
}

Launch operand_launch(std::string_view source, const FullyConnected& fc, const DeviceCaps& device, Tile tile,
                      const Ring& ring) {
  // A row of up to 20 vectors a work-item stays in registers.
  const std::int64_t items = std::clamp<std::int64_t>(power_of_two_above(fc.weights.k / 16), 64, 512);
  return launch_of(source, fc, device, tile, ring, std::min(items, power_of_two_below(device.max_group_size)));
}

Launch product_launch(std::string_view source, const FullyConnected& fc, const DeviceCaps& device, Tile tile,
                      const Ring& ring) {
  const std::int64_t consumers = warpgroup_size * tile.warpgroups;
  Launch launch = launch_of(source, fc, device, tile, ring, consumers + (device.ptx_emulated ? 0 : warpgroup_size));
  launch.needs_sm_90a = !device.ptx_emulated;
  launch.defines.integer("WORKERS", consumers).integer("STAGES", ring.stages);
  return launch;
}

}  // namespace nibble::selector::wgmma
