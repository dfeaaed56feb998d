#pragma once

#include <optional>
#include <string>

#include "kernel_selector/eltwise/operations.hpp"
#include "kernel_selector/kernel.hpp"
#include "kernel_selector/selection.hpp"
#include "kernel_selector/weights/format.hpp"
#include "nibble/options.hpp"
#include "nibble/shape.hpp"

namespace nibble::selector {

/// y = residual + activation(norm(x) * W^T + bias), all f32. cl_kernels/fully_connected/fc.h has the details.
struct FullyConnected {
  enum Input : std::uint8_t { x_input, weights_input, gamma_input, bias_input, residual_input, experts_input, inputs };

  WeightsFormat weights;
  /// The rows of the output.
  std::int64_t rows = dynamic;
  Precision precision = Precision::automatic;
  std::optional<float> norm_epsilon = {};
  bool bias = false;
  const Operation* activation = nullptr;
  bool gated = false;
  bool residual = false;
  /// If not 0, `experts_input` picks each output row's matrix, and this many output rows share an input row.
  std::int64_t routed = 0;
  /// The largest magnitude of any scale, which a kernel that narrows the weights must know.
  float largest_scale = 1;
};

KernelList<FullyConnected> kernels(const FullyConnected&);
std::string tuning_key(const FullyConnected& fc);

/// The layout for a matrix that `users` multiply by: the tuned one if known, and one that a forced kernel can read.
Layout choose_layout(const std::vector<FullyConnected>& users, const Context& context);

}  // namespace nibble::selector
