#include "kernel_selector/fully_connected/common.hpp"

namespace nibble::selector {
namespace {

/// Beyond `few_rows` the weights are read once for each block of rows.
constexpr std::int64_t most_rows = 24;

/// A tiled kernel is some microseconds slower to start and to finish, which it makes up on all but small matrices.
bool tiled_is_faster(const FullyConnected& fc, const DeviceCaps& device) {
  const std::int64_t rows = fc.rows;
  const std::int64_t bytes_per_unit = ceil_div(rows, few_rows) * fc.weights.payload_bytes() / device.compute_units;
  if (wgmma_refusal(fc, device).empty()) return rows > few_rows / 2 && bytes_per_unit > 80'000;
  return dequantize_refusal(fc, device).empty() && rows > few_rows && bytes_per_unit > 200'000;
}

template <bool one_row>
Verdict accepts(const FullyConnected& fc, const DeviceCaps& device) {
  if (const std::string reason = mma_refusal(fc, device); !reason.empty()) return refuse("{}", reason);
  if (one_row) return accept_one_row(fc, Priority::specialised);
  return accept_few_rows(fc, tiled_is_faster(fc, device) ? Priority::general : Priority::specialised, most_rows);
}

std::int64_t row_block(const FullyConnected& fc) { return std::min(few_rows, power_of_two_above(fc.rows)); }

struct Split {
  std::int64_t warps, tiles, depth;
};

std::int64_t registers(const FullyConnected& fc, Split shape) {
  const std::int64_t code_words = 2 * bit_width(fc.weights.type);
  const std::int64_t table_words = 2 * (128 / fc.weights.span(128));
  const std::int64_t input_words = 4 * row_block(fc) + (fc.prologue.norm_epsilon ? 4 : 0);
  const std::int64_t loads = shape.depth * (shape.tiles * (code_words + table_words) + input_words);
  // Sums and addresses take the registers of loads that are done with, unless further loads follow.
  const bool one_turn = shape.warps >= ceil_div(fc.weights.k, 128);
  const std::int64_t sum_words = 6 * shape.tiles;
  const std::int64_t address_words = 24;
  return loads + (one_turn ? address_words / 4 : sum_words + address_words);
}

/// The size of the kernel's WarpMemory.
std::int64_t warp_bytes(const FullyConnected& fc, Split shape) {
  const std::int64_t rows = row_block(fc);
  const std::int64_t gamma_vectors = fc.prologue.norm_epsilon && rows > 1 ? 32 : 1;
  const std::int64_t operand_vectors = rows == few_rows ? 1 : 20 * rows;
  const std::int64_t result_floats = rows * (16 * shape.tiles + 1);
  return 16 * std::max(gamma_vectors + operand_vectors, ceil_div(result_floats, 4));
}

bool fits(const FullyConnected& fc, const DeviceCaps& device, Split shape) {
  const std::int64_t rows = row_block(fc);
  const std::int64_t items = 32 * shape.warps;
  const std::int64_t local_bytes = shape.warps * warp_bytes(fc, shape);
  return shape.tiles % (fc.weights.tile() / 16) == 0 && 16 * shape.tiles <= fc.weights.expert_stride() &&
         items <= device.max_group_size && 8 * shape.tiles * rows <= items && local_bytes <= device.local_memory &&
         registers(fc, shape) <= std::min<std::int64_t>(255, 65536 / round_up(items, 128));
}

/// What sweeps on an H200 and an H100 found best. A large matrix runs in small work-groups, several to a compute unit,
/// which overlap each other's waits. A small one gets one work-group a compute unit, with all its loads in flight at
/// once.
Split ideal_split(const FullyConnected& fc, const DeviceCaps& device) {
  // Several experts run at once.
  const std::int64_t matrices = fc.weights.experts > 0 ? 8 : 1;
  const std::int64_t all_tiles = matrices * ceil_div(fc.weights.n, 16);
  const auto busiest_unit = [&](std::int64_t tiles) {
    return tiles * ceil_div(all_tiles, tiles * device.compute_units);
  };
  if (busiest_unit(1) <= 6) return {32, busiest_unit(1), 1};
  // Four tiles, unless another count shares the work out more evenly. More rows leave registers for fewer.
  const std::int64_t other = row_block(fc) > 2 ? 3 : 6;
  return {4, 20 * busiest_unit(other) < 19 * busiest_unit(4) ? other : 4, 1};
}

std::int64_t distance(Split shape, Split ideal) {
  return 64 * std::abs(shape.tiles - ideal.tiles) + 2 * std::abs(shape.warps - ideal.warps) +
         std::abs(shape.depth - ideal.depth);
}

std::vector<Knobs> variants(const FullyConnected& fc, const DeviceCaps& device) {
  const std::int64_t chunks = ceil_div(fc.weights.k, 128);
  std::vector<Split> shapes;
  for (const std::int64_t wanted : {4, 8, 16, 32}) {
    // The fewest warps that take as many turns; a short K still needs items to finish the outputs.
    const std::int64_t turns = ceil_div(chunks, wanted);
    const std::int64_t warps = wanted == 4 ? 4 : ceil_div(chunks, turns);
    if (wanted > 4 && warps <= wanted / 2) continue;
    for (const std::int64_t tiles : {1, 2, 3, 4, 6, 9}) {
      for (const std::int64_t depth : {1, 2}) {
        if (depth <= turns && fits(fc, device, {warps, tiles, depth})) shapes.push_back({warps, tiles, depth});
      }
    }
  }
  if (shapes.empty()) shapes.push_back({std::max<std::int64_t>(4, fc.weights.tile() / 8), fc.weights.tile() / 16, 1});
  std::ranges::stable_sort(shapes, {}, [&](Split shape) { return distance(shape, ideal_split(fc, device)); });
  std::vector<Knobs> all;
  for (const Split shape : shapes)
    all.push_back({{"warps", shape.warps}, {"tiles", shape.tiles}, {"depth", shape.depth}});
  return all;
}

Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  Launch launch = fc_launch("fc_gemv_mma", fc, device, Tier::ptx, 32 * knobs.at("warps"));
  launch.defines.integer("ROWS", row_block(fc)).integer("TILES", knobs.at("tiles")).integer("DEPTH", knobs.at("depth"));
  launch.defines.integer("SPAN", fc.weights.span(128));
  launch.groups = {ceil_div(fc.weights.expert_stride() / 16, knobs.at("tiles")), ceil_div(fc.rows, row_block(fc)), 1};
  return {{launch}};
}

}  // namespace

extern const Kernel<FullyConnected> fc_gemv_mma{"fc_gemv_mma", accepts<true>, plan, variants, 1e-3};
extern const Kernel<FullyConnected> fc_few_rows_mma{"fc_few_rows_mma", accepts<false>, plan, variants, 1e-3};

}  // namespace nibble::selector
