#pragma once

#include "kernel_selector/dense/forms.hpp"
#include "kernel_selector/eltwise/operations.hpp"
#include "kernel_selector/kernel.hpp"
#include "kernel_selector/weights/format.hpp"
#include "kernel_selector/window.hpp"
#include "nibble/options.hpp"

namespace nibble::selector {

/// y = activation(convolution(x, filters) + bias + residual), all f32 with the channels before the positions.
/// cl_kernels/convolution/convolution.h has the details.
struct Convolution {
  enum Input : std::uint8_t { x_input, filters_input, bias_input, residual_input, inputs };

  std::int64_t images = 0, groups = 0;
  /// Of one group.
  std::int64_t input_channels = 0, output_channels = 0;
  Window window = {};
  bool transposed = false;
  bool bias = false, residual = false;
  const Operation* activation = nullptr;
  /// The filters' buffer never changes, so a rearranged copy of it may be kept.
  bool constant_filters = false;
  Precision precision = Precision::automatic;
  /// Set if the filters are a weight matrix with a row for each output. Only convolution_mma heeds this and `forms`.
  std::optional<WeightsFormat> packed_filters = {};
  Forms forms = {};
};

KernelList<Convolution> kernels(const Convolution&);

/// The activations that every convolution kernel can apply.
inline constexpr std::array<std::string_view, 7> convolution_activations{"ReLU",    "Sigmoid",  "Tanh",  "Silu",
                                                                         "GeluErf", "GeluTanh", "HSwish"};

}  // namespace nibble::selector
