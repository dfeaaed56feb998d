#pragma once

#include "kernel_selector/fully_connected/fully_connected.hpp"

/// What the kernels on cl_kernels/fully_connected/fc_osv.h share.
namespace nibble::selector {

/// Whether a work-item of fc_tiled has registers for 8 x 8 sums, with which it beats fc_tiled_subgroups.
inline bool holds_large_tiles(const DeviceCaps& device) { return device.gpu && device.lane_registers >= 128; }

/// For that header's SUBNORMAL_CODES. OpenCL lets a GPU flush subnormal numbers, or be slow on them. Those that run
/// inline PTX are known to do neither.
inline bool reads_codes_as_subnormals(const FullyConnected& fc, const DeviceCaps& device) {
  return device.subgroups_by_shfl && device.gpu && device.lane_registers >= 128 && fc.rows == 1 &&
         !is_floating(fc.weights.type) && fc.weights.span(2) == 2;
}

}  // namespace nibble::selector
