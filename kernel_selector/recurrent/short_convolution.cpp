#include "kernel_selector/recurrent/recurrent.hpp"

namespace nibble::selector {
namespace {

Plan plan(const ShortConvolution& c, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch("short_convolution", device, Tier::portable, plain_group_size(device));
  launch.defines.integer("CHANNELS", c.channels).integer("TAPS", c.taps).integer("KEPT", c.kept);
  launch.defines.integer("SLOT_FLOATS", slot_floats(c.channels * c.kept));
  launch.defines.flag("BEFORE", c.before).flag("AFTER", c.after).flag("BIAS", c.bias).flag("SILU", c.silu);
  launch.groups = {c.rows, ceil_div(c.channels, launch.group_size), 1};
  for (std::size_t input = 0; input < ShortConvolution::sizes_input; ++input) launch.args.push_back(Arg::input(input));
  launch.args.insert(launch.args.end(), {Arg::output(), Arg::value(c.sources)});
  return {{launch}};
}

const Kernel<ShortConvolution> short_convolution_ref{"short_convolution_ref", accept_all<Priority::reference>, plan};

}  // namespace

KernelList<ShortConvolution> kernels(const ShortConvolution& /*params*/) {
  static const std::array list{&short_convolution_ref};
  return list;
}

}  // namespace nibble::selector
