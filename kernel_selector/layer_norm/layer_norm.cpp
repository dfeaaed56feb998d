#include "kernel_selector/layer_norm/layer_norm.hpp"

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

const Kernel<LayerNorm> layer_norm{"layer_norm", accept_all<Priority::general>, plan_tuned};
const Kernel<LayerNorm> layer_norm_ref{"layer_norm_ref", accept_all<Priority::reference>, plan_reference};

}  // namespace

KernelList<LayerNorm> kernels(const LayerNorm& /*params*/) {
  static const std::array list{&layer_norm, &layer_norm_ref};
  return list;
}

}  // namespace nibble::selector
