#include "kernel_selector/dense/tiling.hpp"

#include <algorithm>
#include <map>

#include "base/arithmetic.hpp"

namespace nibble::selector {
namespace {

/// Each is a program to build. Larger tiles leave a compute unit one work-group, whose waits nothing hides.
constexpr std::array<Tiling, 4> tile_shapes{{{64, 64, 2}, {64, 64, 4}, {64, 128, 3}, {128, 128, 2}}};

double real(std::int64_t count) { return static_cast<double>(count); }

std::int64_t chunks_of(const DenseProduct& product) { return ceil_div(product.terms, piece_terms) * product.taps(); }

/// The clock cycles of the busiest compute unit. The constants rank the tilings as an H200 does.
double cycles(const DenseProduct& product, const Tiling& tiling, const DeviceCaps& device) {
  const double products_a_cycle = tiling.wgmma ? 1700 : 900;
  constexpr double operand_bytes_a_cycle = 40;
  constexpr double output_bytes_a_cycle = 10;
  constexpr double partial_bytes_a_cycle = 40;
  constexpr double start_latency = 6500;
  constexpr double handover_latency = 14000;
  // All warps of a work-group wait for the last.
  const double chunk_latency = 200 * real(tiling.rows / 16);

  const std::int64_t groups = ceil_div(tiling.tiles(product) * tiling.splits, device.compute_units);
  const double chunks = real(ceil_div(chunks_of(product), tiling.splits));
  const double sums = real(tiling.rows * tiling.columns);
  const double chunk =
      std::max(sums * piece_terms / products_a_cycle, real(tiling.chunk_bytes()) / operand_bytes_a_cycle);
  const double output = 4 * sums / output_bytes_a_cycle;
  const double busy = real(groups) * (chunks * chunk + output);
  const double handover =
      tiling.splits > 1 ? handover_latency + real(tiling.splits) * 4 * sums / partial_bytes_a_cycle : 0;
  const double waits = start_latency + chunks * chunk_latency + handover;
  return busy +
         real(ceil_div(groups, tiling.resident)) * waits / (groups > tiling.resident ? real(tiling.resident) : 1);
}

}  // namespace

std::int64_t Tiling::stages(const DeviceCaps& device) const {
  constexpr std::int64_t most = 6;
  return std::min(local_memory_for(device, resident) / chunk_bytes(), most);
}

std::int64_t Tiling::tiles(const DenseProduct& product) const {
  return product.products * ceil_div(product.rows, rows) * ceil_div(product.columns, columns);
}

std::vector<Tiling> best_tilings(const DenseProduct& product, const DeviceCaps& device) {
  constexpr double worst_ratio = 1.25;
  std::multimap<double, Tiling> by_cycles;
  for (Tiling tiling : tile_shapes) {
    tiling.wgmma = device.wgmma;
    if (tiling.stages(device) < 2 || 2 * tiling.rows > device.max_group_size) continue;
    // An output with its channels first is slow to write, and only more work-groups hide that.
    if (product.positions > 0 && tiling.rows > 64) continue;
    // Each warp of a split tile has a counter.
    const std::int64_t most_groups =
        std::min(device.compute_units * tiling.resident, max_counters / (tiling.rows / 16));
    for (tiling.splits = 1; tiling.splits <= std::min(term_parts, chunks_of(product)); ++tiling.splits) {
      if (tiling.splits > 1 && tiling.tiles(product) * tiling.splits > most_groups) break;
      if (term_parts % tiling.splits == 0) by_cycles.emplace(cycles(product, tiling, device), tiling);
    }
  }
  std::vector<Tiling> best;
  for (const auto& [estimate, tiling] : by_cycles) {
    if (estimate <= worst_ratio * by_cycles.begin()->first) best.push_back(tiling);
  }
  return best;
}

}  // namespace nibble::selector
