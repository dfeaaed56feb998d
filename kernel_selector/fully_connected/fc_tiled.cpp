#include "kernel_selector/fully_connected/common.hpp"
#include "kernel_selector/tile.hpp"

namespace nibble::selector {
namespace {

Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch = fc_launch("fc_tiled", fc, device, Tier::portable, tile_group_size(device));
  cover_tiles(launch, device, 1, fc.rows, fc.weights.n);
  return {{launch}};
}

}  // namespace

extern const Kernel<FullyConnected> fc_tiled{"fc_tiled", accept_all<Priority::general>, plan, nullptr, 1.3e-5};

}  // namespace nibble::selector
