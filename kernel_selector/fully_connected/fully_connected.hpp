#pragma once

#include <optional>
#include <string>

#include "kernel_selector/dense/forms.hpp"
#include "kernel_selector/eltwise/operations.hpp"
#include "kernel_selector/kernel.hpp"
#include "kernel_selector/selection.hpp"
#include "kernel_selector/weights/format.hpp"
#include "nibble/options.hpp"
#include "nibble/shape.hpp"

namespace nibble::selector {

/// What a product does to each row of its input first.
struct Prologue {
  /// Of an RMSNorm, whose weight is `gamma_input`.
  std::optional<float> norm_epsilon = {};
};

/// Makes a gated output activation(slope * min(gate, limit)) / slope * (clamp(up, -limit, limit) + offset). With Silu
/// that is gpt-oss's SwiGLU.
struct GateClamp {
  float limit, slope = 1, offset = 0;

  /// Those of `clamp_gate` in cl_kernels/eltwise/functions.h, after the sums.
  std::string arguments() const {
    return float_literal(limit) + ", " + float_literal(slope) + ", " + float_literal(offset);
  }
  bool operator==(const GateClamp&) const = default;
};

/// What a product does to its sums, in this order.
struct Epilogue {
  /// Of a stack, each matrix has its own: [experts][N].
  bool bias = false;
  const Operation* activation = nullptr;
  /// The matrix's rows alternate between gate and up, and the output is activation(gate) * up.
  bool gated = false;
  bool residual = false;
  std::optional<GateClamp> clamp = {};

  bool is_empty() const { return !bias && activation == nullptr && !gated && !residual; }
};

/// y = residual + activation(norm(x) * W^T + bias), all f32. cl_kernels/fully_connected/fc.h has the details.
struct FullyConnected {
  enum Input : std::uint8_t { x_input, weights_input, gamma_input, bias_input, residual_input, experts_input, inputs };

  WeightsFormat weights;
  /// The rows of the output.
  std::int64_t rows = dynamic;
  Precision precision = Precision::automatic;
  Prologue prologue = {};
  Epilogue epilogue = {};
  /// The largest magnitude of any scale, which a kernel that narrows the weights must know.
  float largest_scale = 1;
  Forms forms = {};
};

KernelList<FullyConnected> kernels(const FullyConnected&);
std::string tuning_key(const FullyConnected& fc);

/// The layout for a matrix that `users` multiply by: the tuned one if known, and one that a forced kernel can read.
Layout choose_layout(const std::vector<FullyConnected>& users, const Context& context);

}  // namespace nibble::selector
