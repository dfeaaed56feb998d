#include "kernel_selector/xmx.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"

namespace nibble::selector {

std::string xmx_refusal(const DeviceCaps& device) {
  if (device.xmx == 0) return device.xmx_fault.empty() ? "the device has no XMX matrix units" : device.xmx_fault;
  if (device.subgroup_size == 0 || !device.required_subgroup_size || !device.block_reads || !device.fp16 ||
      device.subgroups_by_shfl)
    return "it needs Intel's sub-groups with block reads, and f16 arithmetic";
  return {};
}

DeviceCaps xmx_view(const DeviceCaps& device) {
  DeviceCaps view = device;
  view.subgroup_size = device.xmx;
  return view;
}

void use_xmx(Launch& launch, const DeviceCaps& device, std::int64_t sums) {
  launch.defines.flag("XMX_EMULATED", device.xmx_emulated);
  if (sums > 64 && !device.xmx_emulated) launch.build_options += " -cl-intel-256-GRF-per-thread";
}

std::int64_t most_xmx_subgroups(const DeviceCaps& device) {
  return std::min<std::int64_t>(8, power_of_two_below(device.max_group_size / device.xmx));
}

Launch xmx_probe(const DeviceCaps& device) {
  Launch launch("xmx_probe", xmx_view(device), Tier::subgroups, device.xmx);
  // It also shows that the compiler takes the option for more registers.
  use_xmx(launch, device, 128);
  launch.args = {Arg::output()};
  return launch;
}

}  // namespace nibble::selector
