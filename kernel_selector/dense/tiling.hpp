#pragma once

#include "kernel_selector/dense/product.hpp"

namespace nibble::selector {

/// CHUNKS of cl_kernels/dense/product.h. The number of splits divides it.
inline constexpr std::int64_t term_parts = 48;

/// How product_mma cuts up its work.
struct Tiling {
  std::int64_t rows, columns;
  /// The work-groups that share a compute unit's registers and local memory.
  std::int64_t resident;
  std::int64_t splits = 1;
  bool wgmma = false;

  /// Of both operands, with the scales of the left one.
  std::int64_t chunk_bytes() const { return narrow_bytes(rows) + 2 * piece_terms * columns; }
  std::int64_t stages(const DeviceCaps& device) const;
  std::int64_t tiles(const DenseProduct& product) const;
};

/// The one with the least estimated time, and then those that come near it.
std::vector<Tiling> best_tilings(const DenseProduct& product, const DeviceCaps& device);

}  // namespace nibble::selector
