#pragma once

#include "kernel_selector/fully_connected/common.hpp"

/// What the wgmma products share: the shapes of a tile and of its ring, and what they cost.
namespace nibble::selector::wgmma {

/// A work-group's tile: `rows` by 64 outputs for each of its consumer warpgroups.
struct Tile {
  std::int64_t rows, warpgroups;

  std::int64_t outputs() const { return 64 * warpgroups; }
  std::int64_t warps() const { return 4 * warpgroups; }
  std::int64_t sum_bytes() const { return 4 * rows * outputs(); }
};

inline constexpr std::int64_t most_warpgroups = 5;

/// The most consumer warpgroups that leave each other enough registers for tiles of so many rows.
std::int64_t warpgroups_that_fit(const WeightsFormat& weights, const DeviceCaps& device, std::int64_t rows);

/// The ring in local memory, as cl_kernels/fully_connected/fc_wgmma_ring.h lays it out.
struct Ring {
  bool scales_sums;
  std::int64_t chunk_blocks, span, stages;

  std::int64_t chunk() const { return 64 * chunk_blocks; }
};

Ring ring_for(const WeightsFormat& weights, const DeviceCaps& device, Tile tile);

inline double real(std::int64_t count) { return static_cast<double>(count); }

/// Estimates in clock cycles of one compute unit, fitted to an H200's times. `busy` work-groups share the
/// memory's speed, and each reads `weight_share` of its weights from there and the rest from the L2 cache.
double chunk_cycles(const WeightsFormat& weights, const DeviceCaps& device, Tile tile, const Ring& ring, double busy,
                    double weight_share);
double handover_cycles(Tile tile);
double adding_cycles(Tile tile, std::int64_t segments);
double storing_cycles(Tile tile);

/// The settings of knobs by their estimates. A tuned setting serves every row count whose list has it, so the list ends
/// where the estimate gets clearly worse.
std::vector<Knobs> best_of(const std::multimap<double, Knobs>& by_cycles);

/// Scratch for so many rows of the operand, as the arguments `blocks`, `factors` and `totals`.
std::vector<Arg> add_operand(Plan& plan, const WeightsFormat& weights, const Ring& ring, std::int64_t rows);

/// A launch that makes the operand with a work-group for each row, and one that multiplies. Neither has arguments yet.
Launch operand_launch(std::string_view source, const FullyConnected& fc, const DeviceCaps& device, Tile tile,
                      const Ring& ring);
Launch product_launch(std::string_view source, const FullyConnected& fc, const DeviceCaps& device, Tile tile,
                      const Ring& ring);

}  // namespace nibble::selector::wgmma
