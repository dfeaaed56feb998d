#include "kernel_selector/range/range.hpp"

namespace nibble::selector {
namespace {

Plan plan(const Range& range, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch("range", device, Tier::portable, plain_group_size(device));
  const bool floats = is_floating(range.type);
  launch.defines.type("TYPE", range.type).text("NUMBER", floats ? "float" : "ulong");
  launch.cover(range.count);
  launch.args = {Arg::output(), floats ? Arg::value(range.float_start) : Arg::int64(range.integer_start),
                 floats ? Arg::value(range.float_step) : Arg::int64(range.integer_step), Arg::int64(range.count)};
  return {{launch}};
}

const Kernel<Range> range_ref{"range_ref", accept_all<Priority::reference>, plan};

}  // namespace

KernelList<Range> kernels(const Range& /*params*/) {
  static const std::array list{&range_ref};
  return list;
}

}  // namespace nibble::selector
