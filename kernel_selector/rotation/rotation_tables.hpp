#pragma once

#include "kernel_selector/kernel.hpp"

namespace nibble::selector {

/// Inputs: a position for each row, and the f32 frequencies. Outputs: the cosines and the sines of their products,
/// times `factor`, as f32 [rows][copies][frequencies].
struct RotationTables {
  DataType position_type;
  std::int64_t rows, frequencies, copies;
  float factor = 1;
};

KernelList<RotationTables> kernels(const RotationTables&);

}  // namespace nibble::selector
