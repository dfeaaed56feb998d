#include <algorithm>

#include "base/arithmetic.hpp"
#include "kernel_selector/experts/experts.hpp"

namespace nibble::selector {
namespace {

Verdict accepts(const ExpertRouting& routing, const DeviceCaps& device) {
  if (8 * (routing.top_k + 256) > device.local_memory)
    return refuse("{} chosen experts do not fit in local memory", routing.top_k);
  return accept(Priority::general);
}

/// As few sub-groups as hold the scores in half of their registers, since a single one needs no barrier.
std::int64_t group_size(const ExpertRouting& routing, const DeviceCaps& device) {
  if (!device.gpu) return 1;
  const std::int64_t held = std::min<std::int64_t>(32, device.lane_registers / 2);
  const std::int64_t lanes = device.tier() == Tier::portable ? 32 : device.lanes(device.tier());
  return std::min(round_up(ceil_div(routing.experts, held), lanes), power_of_two_below(device.max_group_size));
}

Plan plan(const ExpertRouting& routing, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch("expert_routing", device, device.cooperative_tier(), group_size(routing, device));
  launch.defines.integer("EXPERTS", routing.experts).integer("TOP_K", routing.top_k);
  launch.defines.integer("RENORMALISE", routing.renormalise ? 1 : 0).integer("HAS_FACTORS", routing.factors ? 1 : 0);
  launch.defines.flag("HAS_REDUX", launch.tier == Tier::ptx && device.has_mma());
  launch.groups[0] = routing.tokens;
  launch.args = {Arg::input(0), routing.factors ? Arg::input(1) : Arg::none(), Arg::output(0), Arg::output(1)};
  return {{launch}};
}

const Kernel<ExpertRouting> expert_routing{"expert_routing", accepts, plan};

}  // namespace

KernelList<ExpertRouting> kernels(const ExpertRouting& /*params*/) {
  static const std::array list{&expert_routing};
  return list;
}

}  // namespace nibble::selector
