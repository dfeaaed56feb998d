#include "kernel_selector/experts/expert_product.hpp"

#include <cmath>

#include "kernel_selector/experts/sorted_rows.hpp"
#include "kernel_selector/fully_connected/common.hpp"

namespace nibble::selector {

extern const Kernel<FullyConnected> fc_gemv_mma, fc_gemv_vector, fc_gemv_subgroups, fc_gemv_portable, fc_ref;
extern const Kernel<FullyConnected> fc_few_rows_subgroups, fc_few_rows_portable;
extern const Kernel<FullyConnected> fc_tiled_mma, fc_tiled_xmx, fc_tiled_vector, fc_tiled_subgroups, fc_tiled;

namespace {

/// CUDA's limit on all axes of a grid but the first.
constexpr std::int64_t most_groups_across = 65535;

std::vector<Knobs> variants_of(const Kernel<FullyConnected>& kernel, const FullyConnected& fc,
                               const DeviceCaps& device) {
  return kernel.variants != nullptr ? kernel.variants(fc, device) : std::vector<Knobs>(1);
}

FullyConnected with_rows(FullyConnected fc, std::int64_t rows) {
  fc.rows = rows;
  return fc;
}

/// A GEMV of the fully connected primitive, under its own name, with its grid repeated for each row along `axis`.
template <const Kernel<FullyConnected>& gemv, std::size_t axis>
const Kernel<ExpertProduct>* for_each_row() {
  static const Kernel<ExpertProduct> kernel{
      gemv.name,
      [](const ExpertProduct& product, const DeviceCaps& device) {
        if (axis > 0 && device.ptx > 0 && product.rows > most_groups_across)
          return refuse("{} routed rows; a grid holds {}", product.rows, most_groups_across);
        return gemv.accepts(product.each, device);
      },
      [](const ExpertProduct& product, const DeviceCaps& device, const Knobs& knobs) {
        Launch launch = gemv.plan(product.each, device, knobs).launches().at(0);
        define_experts(launch.defines, product);
        launch.groups[axis] *= product.rows;
        launch.args.back() = Arg::int32(product.rows);
        return Plan{{launch}};
      },
      [](const ExpertProduct& product, const DeviceCaps& device) { return variants_of(gemv, product.each, device); },
      gemv.tolerance};
  return &kernel;
}

/// How a fully connected kernel serves sorted rows.
struct Grouping {
  /// The rows of a tile, both powers of two.
  std::int64_t smallest_tile, largest_tile;
  /// The mean rows an expert from which it is faster than the kernels after it in the list.
  double least_rows;

  std::int64_t tile_rows(const ExpertProduct& product) const {
    return std::clamp(power_of_two_above(std::llround(1.5 * rows_an_expert(product))), smallest_tile, largest_tile);
  }
};

/// The work-groups of one tile should fill only its share of the device.
DeviceCaps share_of(DeviceCaps device, const ExpertProduct& product, std::int64_t tile_rows) {
  device.compute_units = ceil_div(device.compute_units, std::llround(expected_tiles(product, tile_rows)));
  return device;
}

template <const Kernel<FullyConnected>& kernel, const Grouping& grouping>
Verdict accepts_sorted(const ExpertProduct& product, const DeviceCaps& device) {
  if (const std::string reason = sort_refusal(product, device); !reason.empty()) return refuse("{}", reason);
  const std::int64_t tile_rows = grouping.tile_rows(product);
  if (Verdict verdict = kernel.accepts(with_rows(product.each, tile_rows), device); !verdict) return verdict;
  if (const std::int64_t tiles = most_tiles(product, tile_rows); device.ptx > 0 && tiles > most_groups_across)
    return refuse("{} tiles of rows; a grid holds {}", tiles, most_groups_across);
  return accept(grouped_priority(product, device, grouping.least_rows));
}

/// A kernel without scratch, under its own name, with its grid repeated for each tile of sorted rows.
template <const Kernel<FullyConnected>& kernel, const Grouping& grouping>
const Kernel<ExpertProduct>* for_each_tile() {
  static const Kernel<ExpertProduct> sorted{
      kernel.name, accepts_sorted<kernel, grouping>,
      [](const ExpertProduct& product, const DeviceCaps& device, const Knobs& knobs) {
        const std::int64_t tile_rows = grouping.tile_rows(product);
        Launch launch = kernel.plan(with_rows(product.each, tile_rows), device, knobs).launches().at(0);
        launch.groups[2] = most_tiles(product, tile_rows);
        return with_sorted_rows({{launch}}, product, device, tile_rows);
      },
      [](const ExpertProduct& product, const DeviceCaps& device) {
        const std::int64_t tile_rows = grouping.tile_rows(product);
        return variants_of(kernel, with_rows(product.each, tile_rows), share_of(device, product, tile_rows));
      },
      kernel.tolerance};
  return &sorted;
}

/// A tile costs tensor cores little more than a row does. The other kernels do the arithmetic of its padding too.
constexpr Grouping by_mma{16, 64, 2};
constexpr Grouping by_few_rows{4, few_rows, 2};
constexpr Grouping by_blocks{64, 64, 5};
constexpr Grouping by_whole_tiles{64, 64, 24};

/// A kernel for matrix units takes all slots as one matrix, so that it has scratch for them and can split K.
template <const Kernel<FullyConnected>& kernel>
const Kernel<ExpertProduct>* over_all_slots() {
  static const Kernel<ExpertProduct> sorted{
      kernel.name, accepts_sorted<kernel, by_mma>,
      [](const ExpertProduct& product, const DeviceCaps& device, const Knobs& knobs) {
        const std::int64_t tile_rows = 8 * knobs.at("octets");
        const FullyConnected slots = with_rows(product.each, most_tiles(product, tile_rows) * tile_rows);
        return with_sorted_rows(kernel.plan(slots, device, knobs), product, device, tile_rows);
      },
      [](const ExpertProduct& product, const DeviceCaps& device) {
        const std::int64_t tile_rows = by_mma.tile_rows(product);
        std::vector<Knobs> all =
            kernel.variants(with_rows(product.each, tile_rows), share_of(device, product, tile_rows));
        Knobs first = all.front();
        first["octets"] = tile_rows / 8;
        return with_default(std::move(first), std::move(all));
      },
      kernel.tolerance};
  return &sorted;
}

}  // namespace

KernelList<ExpertProduct> kernels(const ExpertProduct& /*params*/) {
  static const std::array list{
      NIBBLE_KERNEL(ExpertProduct, expert_wgmma),
      over_all_slots<fc_tiled_mma>(),
      over_all_slots<fc_tiled_xmx>(),
      for_each_tile<fc_tiled_vector, by_blocks>(),
      for_each_tile<fc_tiled_subgroups, by_blocks>(),
      for_each_tile<fc_few_rows_subgroups, by_few_rows>(),
      for_each_tile<fc_tiled, by_whole_tiles>(),
      for_each_tile<fc_few_rows_portable, by_few_rows>(),
      for_each_row<fc_gemv_mma, 1>(),
      for_each_row<fc_gemv_vector, 0>(),
      for_each_row<fc_gemv_subgroups, 0>(),
      for_each_row<fc_gemv_portable, 1>(),
      for_each_row<fc_ref, 0>(),
  };
  return list;
}

std::string tuning_key(const ExpertProduct& product) {
  const std::int64_t rows_of_a_token = product.routed > 0 ? product.top_k : product.each.weights.experts;
  return product.rows <= rows_of_a_token ? tuning_key(product.each) : "";
}

}  // namespace nibble::selector
