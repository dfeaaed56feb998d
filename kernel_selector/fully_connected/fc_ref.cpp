#include "kernel_selector/fully_connected/common.hpp"

namespace nibble::selector {
namespace {

Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch = fc_launch("fc_ref", fc, device, Tier::portable, 32);
  launch.cover(fc.rows * ceil_div(fc.weights.n, 2));
  return {{launch}};
}

}  // namespace

extern const Kernel<FullyConnected> fc_ref{"fc_ref", accept_all<Priority::reference>, plan, nullptr, 1.3e-5};

}  // namespace nibble::selector
