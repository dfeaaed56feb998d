#pragma once

#include <any>
#include <variant>

#include "kernel_selector/convolution/convolution.hpp"
#include "kernel_selector/matmul/matmul.hpp"
#include "kernel_selector/weights/format.hpp"

/// The work that a plan can hand to oneDNN. graph/onednn/ carries it out.
namespace nibble::selector {

/// y = x * W^T + bias + residual on a CPU, from weights in an osv layout. Buffers: x, the weights, the bias, the
/// residual, y; the two addends may be absent.
struct WeightsProduct {
  WeightsFormat weights;
  std::int64_t rows;
  /// x may be rounded to 16 bits. The weights then have 4 bits and integer zero points, in groups of a multiple of 16.
  bool narrows = false;
};

/// A MatMul's and a Convolution's buffers are their inputs, and then the output.
struct LibraryWork {
  std::variant<WeightsProduct, MatMul, Convolution> kind;
  /// Set instead for another library's work, such as MPI's: the call that the primitive has prepared itself.
  std::any prepared = {};
};

inline LibraryCall library_call(LibraryWork work, std::vector<Arg> buffers) {
  return {std::make_shared<const LibraryWork>(std::move(work)), std::move(buffers)};
}

inline constexpr std::string_view no_library =
    "oneDNN runs only on CPUs and Intel GPUs, and in a build with NIBBLE_ONEDNN";

}  // namespace nibble::selector
