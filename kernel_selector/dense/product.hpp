#pragma once

#include "kernel_selector/dense/narrow.hpp"
#include "kernel_selector/eltwise/operations.hpp"
#include "kernel_selector/kernel.hpp"
#include "kernel_selector/weights/format.hpp"
#include "kernel_selector/window.hpp"

namespace nibble::selector {

/// The tolerance of kernels that round both operands to f16.
inline constexpr double narrow_tolerance = 1e-3;

/// What cl_kernels/dense/product_mma.cl is to compute.
struct DenseProduct {
  /// With a window, `terms` are the channels, and the left operand has `left_rows` positions.
  std::int64_t rows, columns, terms, products = 1;
  Window window = {};
  std::int64_t left_rows = rows;
  /// The rows of one image if the output has its channels first, and else 0.
  std::int64_t positions = 0;
  Arg bias = {}, residual = {};
  const Operation* activation = nullptr;
  bool gated = false;
  Forms forms = {};

  std::int64_t taps() const { return volume(window, &WindowAxis::size); }
};

/// f16 matrices in strips of columns, and their columns' scales if they have any.
struct RightOperand {
  Arg elements, scales;
  std::int64_t strip, strips, strip_terms;
};

/// Whether the weights serve as a right operand as they lie.
bool is_right_operand(const WeightsFormat& weights);

/// These add the launch that narrows the operand, if it needs one. `starts` has one view, of where each product's f32
/// matrix starts.
RightOperand add_right_operand(Plan& plan, const WeightsFormat& weights, const Arg& from, const DeviceCaps& device);
RightOperand add_right_operand(Plan& plan, const DenseProduct& product, const Walk& starts, std::int64_t column_step,
                               std::int64_t term_step, const Arg& from, const DeviceCaps& device);

/// The tilings worth trying, by their estimated time.
std::vector<Knobs> product_variants(const DenseProduct& product, const DeviceCaps& device);

void add_product(Plan& plan, const DenseProduct& product, const Arg& left, const RightOperand& right,
                 const Knobs& knobs, const DeviceCaps& device);

}  // namespace nibble::selector
