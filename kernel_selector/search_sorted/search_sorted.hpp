#pragma once

#include "kernel_selector/kernel.hpp"
#include "kernel_selector/walk.hpp"

namespace nibble::selector {

/// For each value, how many of `size` sorted bounds lie below it. Inputs: the bounds, the values.
struct SearchSorted {
  DataType bound_type;
  DataType value_type;
  DataType index_type;
  /// A bound that equals the value counts too.
  bool counts_equal = false;
  std::int64_t size = dynamic;
  /// Over the output. Its views: where the bounds start, and the value.
  Walk walk = {};
};

KernelList<SearchSorted> kernels(const SearchSorted&);

}  // namespace nibble::selector
