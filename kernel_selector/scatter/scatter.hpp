#pragma once

#include "kernel_selector/eltwise/operations.hpp"
#include "kernel_selector/kernel.hpp"
#include "kernel_selector/walk.hpp"

namespace nibble::selector {

/// Elements of a tensor, named by indices. cl_kernels/scatter/indexed.h has the details.
struct Indexing {
  DataType type;
  DataType index_type;
  /// Over the named elements. Its views: the place before indices are added, the first index, the element's own place.
  Walk walk = {};
  /// For each index of an element: the size of the axis it picks from, and that axis's stride.
  Shape sizes = {};
  Shape strides = {};
};

/// Copies the data and writes updates over it. Inputs: the data, the indices, the updates.
struct Scatter : Indexing {
  /// Joins an element with its update; null to replace it.
  const Operation* combine = nullptr;
  std::int64_t elements = 0;
};

/// Reads the named elements. Inputs: the data, the indices.
struct Pick : Indexing {};

KernelList<Scatter> kernels(const Scatter&);
KernelList<Pick> kernels(const Pick&);

}  // namespace nibble::selector
