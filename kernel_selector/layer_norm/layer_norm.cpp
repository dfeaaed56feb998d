#include "kernel_selector/layer_norm/layer_norm.hpp"

#include "kernel_selector/dense/narrow.hpp"
#include "nibble/shape.hpp"

namespace nibble::selector {
namespace {

Plan plan_with(const LayerNorm& norm, Launch launch, std::int64_t vector) {
  launch.defines.integer("VECTOR", vector)
      .real("EPSILON", norm.epsilon)
      .boolean("HAS_GAMMA", norm.gamma)
      .boolean("HAS_BETA", norm.beta);
  launch.groups[0] = norm.rows;
  launch.args = {Arg::input(0), Arg::input(1), Arg::input(2), Arg::output(), Arg::int64(norm.width)};
  return {{launch}};
}

Plan plan_tuned(const LayerNorm& norm, const DeviceCaps& device, const Knobs& /*knobs*/) {
  const std::int64_t items = !device.gpu ? 1 : norm.width > 1024 ? plain_group_size(device) : 64;
  return plan_with(norm, {"layer_norm", device, device.cooperative_tier(), items}, device.gpu ? 1 : 16);
}

Plan plan_reference(const LayerNorm& norm, const DeviceCaps& device, const Knobs& /*knobs*/) {
  return plan_with(norm, {"layer_norm", device, Tier::portable, 1}, 1);
}

Verdict accepts_mma(const LayerNorm& norm, const DeviceCaps& device) {
  constexpr std::int64_t widest = 8192;
  if (const std::string reason = narrow_refusal(device, Precision::automatic); !reason.empty())
    return refuse("{}", reason);
  if (norm.width == dynamic) return refuse("the width is not known yet");
  if (norm.width % 4 != 0 || norm.width > widest)
    return refuse("a width of {}; it takes multiples of 4 up to {}", norm.width, widest);
  return accept(Priority::tuned);
}

Plan plan_mma(const LayerNorm& norm, const DeviceCaps& device, const Knobs& /*knobs*/) {
  return {{norm_rows_launch(norm, true, device)}};
}

const Kernel<LayerNorm> layer_norm_mma{"layer_norm_mma", accepts_mma, plan_mma};
const Kernel<LayerNorm> layer_norm{"layer_norm", accept_all<Priority::general>, plan_tuned};
const Kernel<LayerNorm> layer_norm_ref{"layer_norm_ref", accept_all<Priority::reference>, plan_reference};

}  // namespace

Launch norm_rows_launch(const LayerNorm& norm, bool centres, const DeviceCaps& device) {
  Launch launch("norm_rows_mma", device, Tier::ptx, 128);
  launch.defines.integer("WIDTH", norm.width).real("EPSILON", norm.epsilon).boolean("CENTRES", centres);
  launch.defines.boolean("HAS_GAMMA", norm.gamma).boolean("HAS_BETA", norm.beta);
  launch.cover(32 * norm.rows);
  launch.args = {Arg::input(0), Arg::input(1), Arg::input(2)};
  add_outputs(launch, norm.forms);
  launch.args.push_back(Arg::int64(norm.rows));
  return launch;
}

KernelList<LayerNorm> kernels(const LayerNorm& /*params*/) {
  static const std::array list{&layer_norm_mma, &layer_norm, &layer_norm_ref};
  return list;
}

}  // namespace nibble::selector
