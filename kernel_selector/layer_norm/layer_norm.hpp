#pragma once

#include "kernel_selector/dense/forms.hpp"
#include "kernel_selector/kernel.hpp"

namespace nibble::selector {

/// Gives rows of f32 a mean of 0 and a variance of 1. Inputs: x, and optionally a factor and an addend for each column.
struct LayerNorm {
  std::int64_t rows, width;
  float epsilon;
  bool gamma = false, beta = false;
  Forms forms = {};
};

KernelList<LayerNorm> kernels(const LayerNorm&);

/// A launch of norm_rows_mma, whose width must be a multiple of 4. Unless it `centres`, it is an RMSNorm.
Launch norm_rows_launch(const LayerNorm& norm, bool centres, const DeviceCaps& device);

}  // namespace nibble::selector
