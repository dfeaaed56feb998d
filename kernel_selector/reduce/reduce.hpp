#pragma once

#include <vector>

#include "kernel_selector/kernel.hpp"
#include "nibble/reduction.hpp"
#include "nibble/shape.hpp"

namespace nibble::selector {

/// Reduces some axes of the input to output 0. argmax and argmin take neighbouring axes, and also give the winner's
/// position among them, flattened, in output 1.
struct Reduce {
  Reduction reduction;
  DataType type;
  /// Empty while the shape is not known.
  Shape shape = {};
  std::vector<bool> reduced = {};
  DataType index_type = DataType::i64;
};

KernelList<Reduce> kernels(const Reduce&);

/// The k largest or smallest along the middle axis of [outer][size][inner]. Outputs: the values, their positions.
struct TopK {
  bool largest;
  DataType type;
  DataType index_type;
  std::int64_t outer, size, inner, k;
  /// Orders the results by position; otherwise the best comes first.
  bool by_position = false;
};

KernelList<TopK> kernels(const TopK&);

/// The constants of cl_kernels/reduce/reduce.h.
void define_reduction(Defines& defines, Reduction reduction, DataType type, DataType output_type, DataType index_type);

}  // namespace nibble::selector
