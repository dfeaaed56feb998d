#pragma once

#include "kernel_selector/fully_connected/fully_connected.hpp"

namespace nibble::selector {

/// Rows that are each multiplied by one matrix of a stack. Its inputs are those of FullyConnected.
struct ExpertProduct {
  /// What happens to one row. Its weights are the whole stack.
  FullyConnected each;
  /// The rows of the output.
  std::int64_t rows = dynamic;
  /// If not 0, `experts_input` picks each output row's matrix, and this many output rows share an input row. Otherwise
  /// the rows are shared out among the matrices in order.
  std::int64_t routed = 0;
  /// The output rows of one token, whose matrices all differ.
  std::int64_t top_k = 1;
};

KernelList<ExpertProduct> kernels(const ExpertProduct&);
/// Only one token is tuned: with more, the best kernel changes with their number.
std::string tuning_key(const ExpertProduct& product);

}  // namespace nibble::selector
