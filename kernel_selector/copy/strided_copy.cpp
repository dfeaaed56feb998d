#include "kernel_selector/copy/strided_copy.hpp"

namespace nibble::selector {
namespace {

Plan plan(const StridedCopy& copy, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Plan plan;
  for (const Region& region : copy.regions) {
    if (element_count(region.shape) > 0) plan.add(plan_region(region, copy.type, device));
  }
  return plan;
}

const Kernel<StridedCopy> strided_copy{"strided_copy", accept_all<Priority::general>, plan};

}  // namespace

Launch plan_region(const Region& region, DataType type, const DeviceCaps& device) {
  Launch launch("strided_copy", device, Tier::portable, plain_group_size(device));
  launch.defines.text("ELEMENT", opaque_type(bit_width(type) / 8));
  const Arg walk = bind_walk(launch, Walk{region.shape, {region.to, region.from}}.merged(), streaming_run(device));
  launch.args = {Arg::input(region.input), Arg::output(), walk};
  return launch;
}

KernelList<StridedCopy> kernels(const StridedCopy& /*params*/) {
  static const std::array list{&strided_copy};
  return list;
}

}  // namespace nibble::selector
