#include "kernel_selector/fully_connected/common.hpp"
#include "kernel_selector/fully_connected/fc_osv.hpp"

namespace nibble::selector {
namespace {

template <bool one_row>
Verdict accepts(const FullyConnected& fc, const DeviceCaps& /*device*/) {
  if (const std::string reason = osv_refusal(fc); !reason.empty()) return refuse("{}", reason);
  return one_row ? accept_one_row(fc, Priority::tuned) : accept_few_rows(fc, Priority::tuned);
}

/// An item's outputs. With more, its loads of the activations count for less.
std::int64_t vector_size(const FullyConnected& fc, const DeviceCaps& device) {
  const int bits = bit_width(fc.weights.type);
  if (bits > 16 || fc.rows > 2 || device.lane_registers < 128) return 4;
  return bits == 8 && fc.rows == 1 ? 16 : 8;
}

std::vector<Knobs> variants(const FullyConnected& fc, const DeviceCaps& device) {
  const WeightsFormat& weights = fc.weights;
  const std::int64_t vector = vector_size(fc, device);
  const std::int64_t largest = power_of_two_below(
      std::min({std::int64_t{512}, device.max_group_size, device.local_memory / (4 * (vector + 2))}));
  std::vector<Knobs> all;
  for (std::int64_t items = 64; items <= largest; items *= 2) {
    for (const std::int64_t span : {8, 16, 32}) all.push_back({{"items", items}, {"span", span}});
  }
  // A few hundred items on each compute unit keep enough loads in flight, if the matrix has columns for them.
  const std::int64_t wanted =
      power_of_two_above(ceil_div(400 * device.compute_units, ceil_div(weights.n, weights.tile())));
  const std::int64_t columns = weights.tile() / vector;
  const std::int64_t useful = power_of_two_above(ceil_div(weights.k, 16) * columns);
  const std::int64_t most = fc.rows == 1 && vector >= 8 ? largest : std::min<std::int64_t>(256, largest);
  const std::int64_t items = std::clamp<std::int64_t>(std::min(std::max<std::int64_t>(wanted, 128), useful), 64, most);
  // Long spans save work on the scales, if each item still has several and the registers for one.
  const int bits = bit_width(weights.type);
  const bool long_spans = fc.rows == 1 && bits == 4 && vector == 8 && weights.k * columns >= 3 * 32 * items;
  return with_default({{"items", items},
                       {"span", long_spans                                ? 32
                                : fc.rows > 2 || bits > 8 || vector == 16 ? 8
                                                                          : 16}},
                      all);
}

Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  constexpr std::int64_t cache_line = 128;
  const WeightsFormat& weights = fc.weights;
  const std::int64_t rows = power_of_two_above(fc.rows);
  const std::int64_t vector = vector_size(fc, device);
  const std::int64_t span = std::max<std::int64_t>(2, weights.span(knobs.at("span")));
  const std::int64_t team = std::clamp<std::int64_t>(4 * cache_line / (weights.tile() * bit_width(weights.type)), 1,
                                                     knobs.at("items") * vector / weights.tile());
  Launch launch = fc_launch("fc_portable", fc, device, Tier::portable, knobs.at("items"));
  launch.defines.integer("ROWS", rows).integer("VECTOR", vector).integer("SPAN", span);
  launch.defines.flag("SUBNORMAL_CODES", reads_codes_as_subnormals(fc, device));
  // A team's columns must share a scale.
  launch.defines.integer("TEAM", std::max<std::int64_t>(1, weights.span(team * span) / span));
  launch.groups = {ceil_div(weights.n, weights.tile()), ceil_div(fc.rows, rows), 1};
  return {{launch}};
}

}  // namespace

extern const Kernel<FullyConnected> fc_gemv_portable{"fc_gemv_portable", accepts<true>, plan, variants, 5e-6};
extern const Kernel<FullyConnected> fc_few_rows_portable{"fc_few_rows_portable", accepts<false>, plan, variants, 5e-6};

}  // namespace nibble::selector
