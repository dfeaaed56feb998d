#pragma once

#include <cstddef>

namespace nibble::selector {

/// Which of a node's tensors are narrow (cl_kernels/dense/narrow.h) instead of wide, which is f32. Only the kernels of
/// dense models heed this; `adapt_to_forms` serves the others.
struct Forms {
  /// The first input.
  bool narrow_input = false;
  /// With both, the narrow one is the second output.
  bool wide_output = true, narrow_output = false;

  std::size_t narrow_port() const { return wide_output ? 1 : 0; }
  bool operator==(const Forms&) const = default;
};

}  // namespace nibble::selector
