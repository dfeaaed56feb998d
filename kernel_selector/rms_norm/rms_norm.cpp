#include "kernel_selector/rms_norm/rms_norm.hpp"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.hpp"
#include "nibble/shape.hpp"

namespace nibble::selector {
namespace {

/// The floats of a row that one work-item may hold: a GPU's registers, or a CPU's first-level cache.
std::int64_t held_limit(const DeviceCaps& device) { return device.gpu ? 32 : 16384; }

std::int64_t largest_group(const DeviceCaps& device) {
  return device.gpu ? std::min<std::int64_t>(1024, power_of_two_below(device.max_group_size)) : 1;
}

std::int64_t vector_size(const RmsNorm& norm, const DeviceCaps& device) {
  const std::int64_t widest = device.gpu ? 128 / bit_width(norm.type) : 16;
  return std::gcd(std::gcd(widest, norm.width), std::gcd(norm.x_stride, norm.residual_stride));
}

Plan plan_with(const RmsNorm& norm, Launch launch, std::int64_t vector) {
  using enum RmsNorm::Residual;
  launch.defines.type("TYPE", norm.type).type("WEIGHT_TYPE", norm.weight_type);
  launch.defines.integer("WIDTH", norm.width).integer("VECTOR", vector);
  launch.defines.real("EPSILON", norm.epsilon).real("WEIGHT_OFFSET", norm.weight_offset);
  launch.defines.flag("ADDS_BEFORE", norm.residual == before).flag("ADDS_AFTER", norm.residual == after);
  if (norm.factor != 1) launch.defines.real("FACTOR", norm.factor);
  launch.groups[0] = norm.rows;
  launch.args = {Arg::input(0),
                 Arg::input(1),
                 Arg::input(2),
                 Arg::output(0),
                 Arg::output(1),
                 Arg::int64(norm.x_stride > 0 ? norm.x_stride : norm.width),
                 Arg::int64(norm.residual_stride > 0 ? norm.residual_stride : norm.width)};
  for (const std::size_t input : {3, 4, 5})
    launch.args.push_back(norm.inner_epsilons ? Arg::input(input) : Arg::none());
  if (const auto& inner = norm.inner_epsilons)
    launch.defines.real("X_EPSILON", (*inner)[0]).real("OTHER_EPSILON", (*inner)[1]);
  return {{launch}};
}

Verdict accepts_one_pass(const RmsNorm& norm, const DeviceCaps& device) {
  const std::int64_t most = held_limit(device) * largest_group(device);
  if (norm.width == dynamic) return refuse("the width is not known yet");
  if (norm.width > most)
    return refuse("a row of {} does not fit in a work-group's registers, which hold {}", norm.width, most);
  return accept(Priority::tuned);
}

std::vector<Knobs> one_pass_variants(const RmsNorm& norm, const DeviceCaps& device) {
  std::vector<Knobs> all;
  for (const std::int64_t held : {16, 8, 32}) {
    const std::int64_t items = std::min(round_up(ceil_div(norm.width, held), 64), largest_group(device));
    if (std::ranges::count(all, Knobs{{"items", items}}) == 0) all.push_back({{"items", items}});
  }
  return all;
}

Plan plan_one_pass(const RmsNorm& norm, const DeviceCaps& device, const Knobs& knobs) {
  return plan_with(norm, {"rms_norm_one_pass", device, device.cooperative_tier(), knobs.at("items")},
                   vector_size(norm, device));
}

Plan plan_two_pass(const RmsNorm& norm, const DeviceCaps& device, const Knobs& /*knobs*/) {
  return plan_with(norm, {"rms_norm_two_pass", device, device.cooperative_tier(), largest_group(device)},
                   vector_size(norm, device));
}

Plan plan_reference(const RmsNorm& norm, const DeviceCaps& device, const Knobs& /*knobs*/) {
  return plan_with(norm, {"rms_norm_two_pass", device, Tier::portable, 1}, 1);
}

const Kernel<RmsNorm> rms_norm_one_pass{"rms_norm_one_pass", accepts_one_pass, plan_one_pass, one_pass_variants};
const Kernel<RmsNorm> rms_norm_two_pass{"rms_norm_two_pass", accept_all<Priority::general>, plan_two_pass};
const Kernel<RmsNorm> rms_norm_ref{"rms_norm_ref", accept_all<Priority::reference>, plan_reference};

}  // namespace

KernelList<RmsNorm> kernels(const RmsNorm& /*params*/) {
  static const std::array list{&rms_norm_one_pass, &rms_norm_two_pass, &rms_norm_ref};
  return list;
}

}  // namespace nibble::selector
