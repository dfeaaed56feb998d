#pragma once

#include "kernel_selector/dense/forms.hpp"
#include "kernel_selector/walk.hpp"
#include "nibble/options.hpp"

/// The host's side of cl_kernels/dense/narrow.h.
namespace nibble::selector {

/// The elements of a piece, unless attention makes each head one.
inline constexpr std::int64_t piece_terms = 64;

/// Empty if kernels may and can work on narrow tensors.
std::string narrow_refusal(const DeviceCaps& device, Precision precision);

std::int64_t narrow_bytes(std::int64_t pieces, std::int64_t terms = piece_terms);

/// Whether rows of that width take no more memory narrow than wide, so that a node's f32 buffer can hold them.
bool fits_narrow(std::int64_t width);

/// Where f32 rows lie that are to become a narrow tensor for each of several products.
struct WideRows {
  /// Each has one view. Together they give where a row starts.
  Walk products, rows;
  /// A row's elements, the distance between them, and how many make a piece.
  std::int64_t terms, step = 1, piece = piece_terms;

  std::int64_t pieces() const;
};

/// One product's f32 matrix, which lies as [rows / positions][width][positions].
struct WideMatrix {
  std::int64_t rows, width, positions = 1;

  WideRows as_rows() const;
};

Launch narrowing_launch(const WideRows& rows, const Arg& from, const Arg& to, const DeviceCaps& device);

/// Adds that launch, and gives the scratch that it fills.
Arg add_narrowing(Plan& plan, const WideRows& rows, const Arg& from, const DeviceCaps& device);

/// Sets WIDE_OUTPUT and NARROW_OUTPUT, and appends those two arguments.
void add_outputs(Launch& launch, Forms forms);

/// Makes all that takes an input or output take `replacement`.
void redirect(Plan& plan, const Arg& old, const Arg& replacement);

/// Puts conversions around a plan that reads and writes wide tensors only.
void adapt_to_forms(Plan& plan, Forms forms, WideMatrix input, WideMatrix output, const DeviceCaps& device);

/// The local memory that a work-group may take if `resident` of them are to share a compute unit.
std::int64_t local_memory_for(const DeviceCaps& device, std::int64_t resident);

/// Keeps the kernel to so few registers that `resident` work-groups fit a compute unit.
void limit_registers(Launch& launch, const DeviceCaps& device, std::int64_t resident);

}  // namespace nibble::selector
