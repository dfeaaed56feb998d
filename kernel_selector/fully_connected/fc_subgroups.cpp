#include "kernel_selector/fully_connected/common.hpp"

namespace nibble::selector {
namespace {

enum class Rows : std::uint8_t { one, few, many };

constexpr std::int64_t lanes = 16;

template <Rows rows>
Verdict accepts(const FullyConnected& fc, const DeviceCaps& device) {
  if (!device.block_reads) return refuse("the device has no sub-group block reads");
  if (device.subgroup_size != lanes || !device.required_subgroup_size)
    return refuse("the device has no sub-groups of 16");
  if (const std::string reason = osv_refusal(fc); !reason.empty()) return refuse("{}", reason);
  if (fc.weights.group % lanes != 0) {
    return refuse("K ({}) and the group size ({}) must be multiples of 16", fc.weights.k, fc.weights.group);
  }
  if (rows == Rows::one) return accept_one_row(fc, Priority::specialised);
  return rows == Rows::few ? accept_few_rows(fc, Priority::specialised) : accept(Priority::tuned);
}

/// The sums of a block of rows take 32 registers of 16 floats at the most: half of what a thread has.
template <Rows rows>
std::int64_t row_block(const FullyConnected& fc) {
  if (rows != Rows::many) return power_of_two_above(fc.rows);
  return fc.weights.tile() == 64 ? 8 : 16;
}

std::int64_t span(const FullyConnected& fc) { return std::gcd<std::int64_t>(fc.weights.group, 128); }

template <Rows rows>
std::vector<Knobs> variants(const FullyConnected& fc, const DeviceCaps& device) {
  const std::int64_t slice_bytes = 4 * row_block<rows>(fc) * (fc.weights.tile() + 1);
  const std::int64_t most = std::min(
      {device.max_group_size / lanes, device.local_memory / slice_bytes, fc.weights.k / span(fc), std::int64_t{16}});
  std::vector<Knobs> all;
  for (std::int64_t slices = 1; slices <= most; slices *= 2) all.push_back({{"slices", slices}});
  // Memory latency is hidden by other hardware threads, of which a compute unit runs about eight.
  const std::int64_t tiles = ceil_div(fc.weights.n, fc.weights.tile());
  const std::int64_t wanted = rows == Rows::many ? 1 : power_of_two_above(ceil_div(16 * device.compute_units, tiles));
  return with_default({{"slices", std::min(wanted, power_of_two_below(most))}}, all);
}

template <Rows rows>
Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  Launch launch = fc_launch("fc_subgroups", fc, device, Tier::subgroups, lanes * knobs.at("slices"));
  launch.defines.integer("ROWS", row_block<rows>(fc)).integer("SPAN", span(fc));
  launch.groups = {ceil_div(fc.rows, row_block<rows>(fc)), ceil_div(fc.weights.n, fc.weights.tile()), 1};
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
