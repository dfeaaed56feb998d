#pragma once

#include <array>
#include <optional>

#include "kernel_selector/kernel.hpp"

namespace nibble::selector {

/// RMSNorm over rows, with an addition before or after it. cl_kernels/rms_norm/rms_norm.h has the details.
/// Inputs: x, the weight, the residual. Outputs: y, and with Residual::before the sum.
struct RmsNorm {
  enum class Residual : std::uint8_t { none, before, after };

  DataType type;
  DataType weight_type;
  std::int64_t rows, width;
  float epsilon;
  float weight_offset = 0;
  Residual residual = Residual::none;
  /// From row to row in x and y, and in the residual and the sum; 0 for dense rows.
  std::int64_t x_stride = 0, residual_stride = 0;
  /// Multiplies y last.
  float factor = 1;
  /// Makes it normalise the sum of two RMSNorms, of x and of other dense rows. Three more inputs are then x's weight,
  /// those rows and their weight. Not with Residual::before.
  std::optional<std::array<float, 2>> inner_epsilons = {};
};

KernelList<RmsNorm> kernels(const RmsNorm&);

}  // namespace nibble::selector
