#include "kernel_selector/convolution/convolution.hpp"

#include <algorithm>

#include "kernel_selector/library.hpp"
#include "kernel_selector/tile.hpp"
#include "nibble/shape.hpp"

namespace nibble::selector {
namespace {

std::vector<Arg> buffers() { return {Arg::input(0), Arg::input(1), Arg::input(2), Arg::input(3), Arg::output()}; }

Launch convolution_launch(std::string_view source, const Convolution& convolution, const DeviceCaps& device,
                          std::int64_t group_size) {
  Launch launch(source, device, Tier::portable, group_size);
  launch.defines.integer("GROUPS", convolution.groups)
      .integer("INPUTS", convolution.input_channels)
      .integer("OUTPUTS", convolution.output_channels);
  launch.defines.boolean("TRANSPOSED", convolution.transposed)
      .boolean("HAS_BIAS", convolution.bias)
      .boolean("HAS_RESIDUAL", convolution.residual);
  launch.defines.text("ACTIVATION(a)", convolution.activation != nullptr ? convolution.activation->float_code : "a");
  launch.args = buffers();
  launch.args.push_back(bind_window(launch, convolution.window));
  launch.args.push_back(Arg::int64(convolution.images * convolution.groups));
  return launch;
}

Verdict accepts_onednn(const Convolution& convolution, const DeviceCaps& device) {
  if (!device.onednn) return refuse("{}", no_library);
  const auto is_unusual = [](const WindowAxis& axis) {
    return axis.in == 0 || std::min(axis.before, axis.after) < 0 || std::max(axis.before, axis.after) >= axis.reach();
  };
  if (convolution.input_channels == 0 || std::ranges::any_of(convolution.window, is_unusual))
    return refuse("some of its windows hold nothing but padding");
  return accept(Priority::specialised);
}

Plan plan_onednn(const Convolution& convolution, const DeviceCaps& /*device*/, const Knobs& /*knobs*/) {
  return {{library_call({convolution}, buffers())}};
}

Verdict accepts_tiled(const Convolution& convolution, const DeviceCaps& /*device*/) {
  if (convolution.output_channels != dynamic && convolution.output_channels < 8)
    return refuse("groups of {} output channels would leave its tiles empty", convolution.output_channels);
  return accept(Priority::general);
}

Plan plan_tiled(const Convolution& convolution, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch = convolution_launch("convolution_tiled", convolution, device, tile_group_size(device));
  cover_tiles(launch, device, convolution.images * convolution.groups, convolution.output_channels,
              volume(convolution.window, &WindowAxis::out));
  return {{launch}};
}

Plan plan_reference(const Convolution& convolution, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch = convolution_launch("convolution_ref", convolution, device, plain_group_size(device));
  launch.cover(convolution.images * convolution.groups * convolution.output_channels *
               volume(convolution.window, &WindowAxis::out));
  return {{launch}};
}

const Kernel<Convolution> convolution_onednn{"convolution_onednn", accepts_onednn, plan_onednn};
const Kernel<Convolution> convolution_tiled{"convolution_tiled", accepts_tiled, plan_tiled};
const Kernel<Convolution> convolution_ref{"convolution_ref", accept_all<Priority::reference>, plan_reference};

}  // namespace

KernelList<Convolution> kernels(const Convolution& /*params*/) {
  static const std::array list{&convolution_onednn, NIBBLE_KERNEL(Convolution, convolution_mma), &convolution_tiled,
                               &convolution_ref};
  return list;
}

}  // namespace nibble::selector
