#pragma once

#include "kernel_selector/kernel.hpp"
#include "kernel_selector/walk.hpp"
#include "nibble/options.hpp"

namespace nibble::selector {

/// The product of two batches of matrices that are both computed at run time.
struct MatMul {
  /// How an operand lies: from one of its rows (of input 1, its columns) to the next, and from term to term.
  struct Steps {
    std::int64_t line = 0, term = 0;
  };

  DataType type;
  std::int64_t rows = dynamic, columns = dynamic, terms = dynamic;
  Steps a = {}, b = {};
  /// Over the output's batch. Its views: where the matrices of input 0 and of input 1 start.
  Walk batch = {{}, {{}, {}}};
  Precision precision = Precision::automatic;
};

KernelList<MatMul> kernels(const MatMul&);

}  // namespace nibble::selector
