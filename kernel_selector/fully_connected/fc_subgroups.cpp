#include "kernel_selector/fully_connected/common.hpp"
#include "kernel_selector/fully_connected/fc_osv.hpp"

namespace nibble::selector {
namespace {

enum class Rows : std::uint8_t { one, few, many };

template <Rows rows>
Verdict accepts(const FullyConnected& fc, const DeviceCaps& device) {
  const std::int64_t lanes = device.subgroup_size;
  if (!device.block_reads) return refuse("the device has no sub-group block reads");
  if ((lanes != 16 && lanes != 32) || !(device.required_subgroup_size || device.subgroups_by_shfl))
    return refuse("the device has no sub-groups of 16 or 32");
  if (const std::string reason = osv_refusal(fc); !reason.empty()) return refuse("{}", reason);
  if (fc.weights.group % lanes != 0) {
    return refuse("K ({}) and the group size ({}) must be multiples of {}", fc.weights.k, fc.weights.group, lanes);
  }
  if (rows == Rows::one) return accept_one_row(fc, Priority::specialised);
  if (rows == Rows::few) return accept_few_rows(fc, Priority::specialised);
  return accept(holds_large_tiles(device) ? Priority::general : Priority::tuned);
}

/// The most rows whose sums and activations leave a lane enough registers for the weights.
template <Rows rows>
std::int64_t row_block(const FullyConnected& fc, const DeviceCaps& device) {
  const bool wide = fc.weights.tile() == 64;
  const std::int64_t most = device.lane_registers >= 128 ? (wide ? 8 : 16)
                                                         : (wide                              ? 4
                                                            : bit_width(fc.weights.type) == 4 ? 12
                                                                                              : 8);
  return rows == Rows::many ? most : std::min(most, power_of_two_above(fc.rows));
}

std::int64_t span(const FullyConnected& fc) { return std::gcd<std::int64_t>(fc.weights.group, 128); }

/// A lane's neighbouring outputs. On Intel's GPUs the lanes share a line, since reading one lane's activation in all of
/// them is free there. On NVIDIA's any shuffle costs the same, and wide loads pay.
std::int64_t vector_size(const FullyConnected& fc, const DeviceCaps& device) {
  const WeightsFormat& weights = fc.weights;
  const std::int64_t lanes = device.subgroup_size;
  // Four widened bytes of each element leave too few registers for the sums of several rows.
  const bool crowded = fc.rows != 1 && bit_width(weights.type) == 8 && device.lane_registers < 128;
  const std::int64_t widest = crowded ? 2 : 32 / std::max(8, bit_width(weights.type));
  const std::int64_t line_columns = bit_width(weights.type) == 4 ? 2 : 1;
  // The columns of a block read must share a scale.
  const std::int64_t most = lanes == 16 && !device.subgroups_by_shfl
                                ? weights.tile() / lanes
                                : span(fc) * weights.tile() / (8 * line_columns * lanes);
  return std::min(widest, most);
}

/// A warp needs more loads in flight than an Intel GPU's thread has room for.
bool are_warps(const DeviceCaps& device) { return device.subgroups_by_shfl || device.subgroup_size == 32; }

std::int64_t span_count(const FullyConnected& fc) { return fc.weights.k / span(fc); }

/// Memory latency is hidden by other sub-groups, of which Intel's compute units run about eight. On NVIDIA's all should
/// start at once and have equally many spans. There are registers for 1,024 items with one span, and 640 with more.
std::int64_t default_slices(const FullyConnected& fc, const DeviceCaps& device, std::int64_t most) {
  const std::int64_t tiles = ceil_div(fc.weights.n, fc.weights.tile());
  if (!are_warps(device))
    return std::min(power_of_two_above(ceil_div(16 * device.compute_units, tiles)), power_of_two_below(most));
  const auto within = [&](std::int64_t items) {
    const std::int64_t own = std::max<std::int64_t>(128, items / ceil_div(tiles, device.compute_units));
    return std::min(own / device.subgroup_size, most);
  };
  const std::int64_t spans = span_count(fc);
  return spans <= within(1024) ? spans : ceil_div(spans, ceil_div(spans, within(640)));
}

template <Rows rows>
std::vector<Knobs> variants(const FullyConnected& fc, const DeviceCaps& device) {
  const std::int64_t slice_bytes = 4 * row_block<rows>(fc, device) * (fc.weights.tile() + 1);
  const std::int64_t most = std::min({device.max_group_size / device.subgroup_size, device.local_memory / slice_bytes,
                                      span_count(fc), std::int64_t{rows == Rows::one && are_warps(device) ? 32 : 16}});
  std::vector<Knobs> all;
  for (std::int64_t slices = 1; slices <= most; slices *= 2) all.push_back({{"slices", slices}});
  return with_default({{"slices", rows == Rows::many ? 1 : default_slices(fc, device, most)}}, all);
}

template <Rows rows>
Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  const bool long_steps = rows == Rows::one && bit_width(fc.weights.type) <= 8 && are_warps(device);
  const std::int64_t slices = knobs.at("slices");
  // The widest tile is for matrices with work-groups enough to hide each other's waits.
  const bool double_buffered = long_steps && fc.weights.tile() < 64;
  // With one span, there is a next step to load only if the steps are short.
  const std::int64_t reads = !long_steps || (double_buffered && slices == span_count(fc)) ? 1 : 4;
  Launch launch = fc_launch("fc_subgroups", fc, device, Tier::subgroups, device.subgroup_size * slices);
  launch.defines.integer("ROWS", row_block<rows>(fc, device)).integer("SPAN", span(fc));
  launch.defines.integer("VECTOR", vector_size(fc, device)).integer("READS", reads);
  launch.defines.flag("DOUBLE_BUFFERED", double_buffered);
  // Each step must find its largest activation, which pays only in a long one.
  launch.defines.flag("SUBNORMAL_CODES", long_steps && reads_codes_as_subnormals(fc, device));
  launch.defines.flag("CONVERTS_BYTES", device.lane_registers < 128);
  launch.groups = {ceil_div(fc.rows, row_block<rows>(fc, device)), ceil_div(fc.weights.n, fc.weights.tile()), 1};
  return {{launch}};
}

template <Rows rows>
constexpr Kernel<FullyConnected> kernel(std::string_view name) {
  return {name, accepts<rows>, plan<rows>, variants<rows>, rows == Rows::many ? 1.3e-5 : 5e-6};
}

}  // namespace

extern const Kernel<FullyConnected> fc_gemv_subgroups = kernel<Rows::one>("fc_gemv_subgroups");
extern const Kernel<FullyConnected> fc_few_rows_subgroups = kernel<Rows::few>("fc_few_rows_subgroups");
extern const Kernel<FullyConnected> fc_tiled_subgroups = kernel<Rows::many>("fc_tiled_subgroups");

}  // namespace nibble::selector
