#include "kernel_selector/experts/sorted_rows.hpp"
#include "kernel_selector/fully_connected/fc_wgmma_tile.hpp"

namespace nibble::selector {
namespace {

using namespace wgmma;

/// The rows that a tile can have. Each is a program to build.
constexpr std::array<std::int64_t, 6> tile_rows{8, 16, 32, 48, 64, 128};

std::int64_t column_tiles(const ExpertProduct& product, Tile tile) {
  return ceil_div(product.each.weights.n, tile.outputs());
}

std::int64_t most_product_tiles(const ExpertProduct& product, Tile tile) {
  return most_tiles(product, tile.rows) * column_tiles(product, tile);
}

/// The clock cycles of the busiest compute unit, less what all choices have in common.
double cycles(const ExpertProduct& product, const DeviceCaps& device, Tile tile, std::int64_t splits) {
  const WeightsFormat& weights = product.each.weights;
  const Ring ring = ring_for(weights, device, tile);
  const double row_tiles = expected_tiles(product, tile.rows);
  const double segments = row_tiles * real(column_tiles(product, tile) * splits);
  // Only the device knows how many there are, so the last wave counts as half full.
  const double waves = std::max(1.0, segments / real(device.compute_units) + 0.5);
  const double matrices = real(product.rows) / rows_an_expert(product);
  const double chunk = chunk_cycles(weights, device, tile, ring, segments / waves, matrices / row_tiles);
  const double ending = splits == 1 ? storing_cycles(tile) : handover_cycles(tile) + adding_cycles(tile, 1);
  return waves * (real(ceil_div(weights.k, ring.chunk())) / real(splits) * chunk + ending);
}

Verdict accepts(const ExpertProduct& product, const DeviceCaps& device) {
  for (const std::string& reason : {wgmma_refusal(product.each, device), sort_refusal(product, device)}) {
    if (!reason.empty()) return refuse("{}", reason);
  }
  // A small tile costs no more than a GEMV.
  return accept(grouped_priority(product, device, 1));
}

std::vector<Knobs> variants(const ExpertProduct& product, const DeviceCaps& device) {
  constexpr std::int64_t most_splits = 16;
  const WeightsFormat& weights = product.each.weights;
  std::multimap<double, Knobs> by_cycles;
  for (const std::int64_t rows : tile_rows) {
    const std::int64_t most = warpgroups_that_fit(weights, device, rows);
    for (std::int64_t warpgroups = std::min<std::int64_t>(2, most); warpgroups <= most; ++warpgroups) {
      const Tile tile{rows, warpgroups};
      const bool has_counters = most_product_tiles(product, tile) * tile.warps() <= max_counters;
      const std::int64_t chunks = ceil_div(weights.k, ring_for(weights, device, tile).chunk());
      for (std::int64_t splits = 1; splits <= (has_counters ? std::min(most_splits, chunks) : 1); ++splits) {
        by_cycles.emplace(cycles(product, device, tile, splits),
                          Knobs{{"rows", rows}, {"warpgroups", warpgroups}, {"splits", splits}});
      }
    }
  }
  return best_of(by_cycles);
}

Plan plan(const ExpertProduct& product, const DeviceCaps& device, const Knobs& knobs) {
  using enum FullyConnected::Input;
  const FullyConnected& fc = product.each;
  const Tile tile{knobs.at("rows"), knobs.at("warpgroups")};
  const Ring ring = ring_for(fc.weights, device, tile);
  const std::int64_t splits = knobs.at("splits");
  const std::int64_t segments = most_product_tiles(product, tile) * splits;
  const std::int64_t input_rows = product.rows / std::max<std::int64_t>(product.routed, 1);

  Plan plan;
  const std::vector<Arg> operand = add_operand(plan, fc.weights, ring, input_rows);
  Launch prepare = operand_launch("expert_wgmma_operand", fc, device, tile, ring);
  define_experts(prepare.defines, product, tile.rows);
  prepare.groups[0] = input_rows;
  prepare.args = operand;
  prepare.args.insert(prepare.args.begin(), {Arg::input(x_input), Arg::input(gamma_input)});
  const Arg sorted = add_sort(plan, prepare, product, device, tile.rows);

  Launch multiply = product_launch("expert_wgmma", fc, device, tile, ring);
  define_experts(multiply.defines, product, tile.rows);
  multiply.defines.boolean("SPLITS_K", splits > 1);
  multiply.groups[0] = std::min(segments, device.compute_units);
  multiply.args = operand;
  multiply.args.insert(multiply.args.end(), {sorted, Arg::input(weights_input), Arg::input(bias_input),
                                             Arg::input(residual_input), Arg::output(), Arg::value(weight_scale(fc)),
                                             splits > 1 ? plan.add_scratch(segments * tile.sum_bytes()) : Arg::none(),
                                             Arg::counters(), Arg::int32(splits)});
  plan.items = {prepare, multiply};
  return plan;
}

}  // namespace

/// It has the name of the kernel that it is made of, so that forcing that one reaches all of a model's products.
extern const Kernel<ExpertProduct> expert_wgmma{"fc_tiled_wgmma", accepts, plan, variants, 1e-3};

}  // namespace nibble::selector
