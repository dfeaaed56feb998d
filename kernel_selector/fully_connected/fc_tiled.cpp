#include "kernel_selector/fully_connected/common.hpp"
#include "kernel_selector/fully_connected/fc_osv.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t depth = 16;

std::int64_t local_bytes(std::int64_t rows, std::int64_t outputs) {
  return 8 * depth * (rows + 4 + outputs) + 16 * rows;
}

std::int64_t side(const DeviceCaps& device) {
  return device.max_group_size >= 256 && local_bytes(64, 64) <= device.local_memory ? 16 : 8;
}

Verdict accepts(const FullyConnected& /*fc*/, const DeviceCaps& device) {
  return accept(device.block_reads && holds_large_tiles(device) ? Priority::tuned : Priority::general);
}

/// The time of the busiest compute unit, in sums. Staging a row or an output of a slab, and reading it back, takes
/// about as long as 20 sums do.
std::int64_t cost(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  const std::int64_t rows = knobs.at("rows");
  const std::int64_t outputs = knobs.at("outputs");
  const std::int64_t waves = ceil_div(ceil_div(fc.rows, rows) * ceil_div(fc.weights.n, outputs), device.compute_units);
  return waves * (rows * outputs + 20 * (rows + outputs));
}

std::vector<Knobs> variants(const FullyConnected& fc, const DeviceCaps& device) {
  const std::int64_t small = 4 * side(device);
  std::vector<Knobs> all{{{"rows", small}, {"outputs", small}}};
  if (!holds_large_tiles(device) || local_bytes(2 * small, 2 * small) > device.local_memory) return all;
  all.push_back({{"rows", small}, {"outputs", 2 * small}});
  if (fc.rows > small) all.push_back({{"rows", 2 * small}, {"outputs", 2 * small}});
  std::ranges::stable_sort(all, {}, [&](const Knobs& knobs) { return cost(fc, device, knobs); });
  return all;
}

Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  const std::int64_t items = side(device);
  Launch launch = fc_launch("fc_tiled", fc, device, Tier::portable, items * items);
  launch.defines.integer("SIDE", items).integer("ROW_VECTORS", knobs.at("rows") / (4 * items));
  launch.defines.integer("OUTPUT_VECTORS", knobs.at("outputs") / (4 * items));
  launch.groups[0] = ceil_div(fc.rows, knobs.at("rows")) * ceil_div(fc.weights.n, knobs.at("outputs"));
  return {{launch}};
}

}  // namespace

extern const Kernel<FullyConnected> fc_tiled{"fc_tiled", accepts, plan, variants, 1.3e-5};

}  // namespace nibble::selector
