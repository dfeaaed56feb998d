#pragma once

#include <algorithm>
#include <numeric>

#include "base/arithmetic.hpp"
#include "kernel_selector/fully_connected/fully_connected.hpp"

/// What the selector files of the fully connected kernels share.
namespace nibble::selector {

/// The most rows for which a kernel reads the weights once.
inline constexpr std::int64_t few_rows = 8;

/// Accept one row, or 2 to `most` rows.
Verdict accept_one_row(const FullyConnected& fc, Priority priority);
Verdict accept_few_rows(const FullyConnected& fc, Priority priority, std::int64_t most = few_rows);

/// Empty if the weights are in an osv layout.
std::string osv_refusal(const FullyConnected& fc);

/// Empty if cl_kernels/fully_connected/fc_mma.h can load the weights on this device.
std::string mma_refusal(const FullyConnected& fc, const DeviceCaps& device);

/// Empty if that header can also dequantize them to f16, and if fc_tiled_wgmma can run.
std::string dequantize_refusal(const FullyConnected& fc, const DeviceCaps& device);
std::string wgmma_refusal(const FullyConnected& fc, const DeviceCaps& device);

/// The power of two by which dequantized weights are multiplied to keep them in f16's range.
float weight_scale(const FullyConnected& fc);

/// A launch with the constants and arguments of cl_kernels/fully_connected/fc.h.
Launch fc_launch(std::string_view source, const FullyConnected& fc, const DeviceCaps& device, Tier tier,
                 std::int64_t group_size);

/// Moves `first` to the front, adding it if it is not there.
std::vector<Knobs> with_default(Knobs first, std::vector<Knobs> others);

}  // namespace nibble::selector
