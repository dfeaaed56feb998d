#include "kernel_selector/fully_connected/common.hpp"

namespace nibble::selector {
namespace {

template <bool one_row>
Verdict accepts(const FullyConnected& fc, const DeviceCaps& /*device*/) {
  if (const std::string reason = osv_refusal(fc); !reason.empty()) return refuse("{}", reason);
  return one_row ? accept_one_row(fc, Priority::tuned) : accept_few_rows(fc, Priority::tuned);
}

std::vector<Knobs> variants(const FullyConnected& fc, const DeviceCaps& device) {
  const std::int64_t largest = std::min<std::int64_t>(512, power_of_two_below(device.max_group_size));
  std::vector<Knobs> all;
  for (std::int64_t items = 64; items <= largest; items *= 2) {
    for (const std::int64_t span : {8, 16, 32}) all.push_back({{"items", items}, {"span", span}});
  }
  const std::int64_t useful = power_of_two_below(ceil_div(fc.weights.k, 16) * fc.weights.tile() / 4);
  return with_default(
      {{"items", std::clamp<std::int64_t>(useful, 64, std::min<std::int64_t>(256, largest))}, {"span", 16}}, all);
}

Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  const std::int64_t rows = power_of_two_above(fc.rows);
  Launch launch = fc_launch("fc_portable", fc, device, Tier::portable, knobs.at("items"));
  launch.defines.integer("ROWS", rows).integer("VECTOR", 4);
  launch.defines.integer("SPAN", std::max<std::int64_t>(2, fc.weights.span(knobs.at("span"))));
  launch.groups = {ceil_div(fc.weights.n, fc.weights.tile()), ceil_div(fc.rows, rows), 1};
  return {{launch}};
}

}  // namespace

extern const Kernel<FullyConnected> fc_gemv_portable{"fc_gemv_portable", accepts<true>, plan, variants, 5e-6};
extern const Kernel<FullyConnected> fc_few_rows_portable{"fc_few_rows_portable", accepts<false>, plan, variants, 5e-6};

}  // namespace nibble::selector
