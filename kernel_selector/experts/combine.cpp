#include <numeric>

#include "base/arithmetic.hpp"
#include "kernel_selector/experts/experts.hpp"

namespace nibble::selector {
namespace {

Plan plan_with(const ExpertCombine& combine, Launch launch, std::int64_t vector) {
  launch.defines.type("TYPE", combine.type).integer("TOP_K", combine.top_k).integer("VECTOR", vector);
  launch.defines.integer("HAS_EXPERTS", combine.has_experts ? 1 : 0).integer("HAS_RESIDUAL", combine.residual ? 1 : 0);
  launch.defines.integer("HAS_SHARED", combine.shared ? 1 : 0);
  if (combine.experts > 0) launch.defines.integer("EXPERTS", combine.experts);
  launch.groups[0] = combine.tokens * ceil_div(combine.width, launch.group_size * vector);
  launch.args = {Arg::input(0),
                 Arg::input(1),
                 Arg::input(2),
                 Arg::input(3),
                 combine.shared ? Arg::input(ExpertCombine::shared_input) : Arg::none(),
                 combine.shared ? Arg::input(ExpertCombine::gate_input) : Arg::none(),
                 Arg::output(),
                 Arg::int32(combine.width),
                 Arg::int32(combine.tokens)};
  return {{launch}};
}

std::vector<Knobs> variants(const ExpertCombine& /*combine*/, const DeviceCaps& device) {
  std::vector<Knobs> all;
  for (const std::int64_t items : {128, 64, 256}) {
    if (items <= device.max_group_size) all.push_back({{"items", items}});
  }
  return all;
}

Plan plan_wide(const ExpertCombine& combine, const DeviceCaps& device, const Knobs& knobs) {
  // All of a token's rows are loaded at once, and may take half of a GPU's registers.
  const std::int64_t held = power_of_two_below(std::max<std::int64_t>(1, device.lane_registers / (2 * combine.top_k)));
  const std::int64_t widest = device.gpu ? std::min<std::int64_t>(128 / bit_width(combine.type), held) : 16;
  const std::int64_t vector = std::gcd(combine.width, widest);
  return plan_with(combine, {"expert_combine", device, device.cooperative_tier(), knobs.at("items")}, vector);
}

Plan plan_reference(const ExpertCombine& combine, const DeviceCaps& device, const Knobs& /*knobs*/) {
  return plan_with(combine, {"expert_combine", device, Tier::portable, plain_group_size(device)}, 1);
}

const Kernel<ExpertCombine> expert_combine{"expert_combine", accept_all<Priority::tuned>, plan_wide, variants};
const Kernel<ExpertCombine> expert_combine_ref{"expert_combine_ref", accept_all<Priority::reference>, plan_reference};

}  // namespace

KernelList<ExpertCombine> kernels(const ExpertCombine& /*params*/) {
  static const std::array list{&expert_combine, &expert_combine_ref};
  return list;
}

}  // namespace nibble::selector
