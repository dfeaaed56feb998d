#include "graph/ocl/ranking.hpp"

#include <algorithm>
#include <tuple>

namespace nibble::ocl {
namespace {

/// The f32 lanes of what a vendor calls a compute unit, to within a factor of two: NVIDIA counts streaming
/// multiprocessors, AMD compute units or pairs of them, and Intel single vector engines.
std::int64_t lanes_per_unit(const Standing& device) {
  switch (device.vendor) {
    case Standing::nvidia: return 128;
    case Standing::amd: return 64;
    // The engines of Xe-HPC and Xe2 are twice as wide, and so are their registers.
    case Standing::intel: return device.caps.lane_registers / 8;
    default: return 16;
  }
}

auto key(const Standing& device) {
  const selector::DeviceCaps& caps = device.caps;
  const std::int64_t speed = caps.compute_units * lanes_per_unit(device) * std::max<std::int64_t>(device.megahertz, 1);
  return std::tuple(!caps.gpu, caps.unified_memory, caps.gpu ? -speed : 0,
                    caps.platform != "Portable Computing Language");
}

}  // namespace

bool ranks_before(const Standing& a, const Standing& b) { return key(a) < key(b); }

}  // namespace nibble::ocl
