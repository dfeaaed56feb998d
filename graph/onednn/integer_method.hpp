#pragma once

#include <algorithm>
#include <bit>
#include <numeric>

#include "kernel_selector/weights/format.hpp"

/// What the instruction sets of integer_product.cpp share.
namespace nibble::onednn::integers {

/// With longer spans, a sum could overflow.
inline constexpr std::int64_t longest_span = 128;

/// The columns that share a scale of the weights, and so one of x.
inline std::int64_t span_of(const selector::WeightsFormat& format) { return std::gcd(format.group, longest_span); }

struct Operands {
  const selector::WeightsFormat& format;
  std::int64_t rows;
  const float* x;
  const std::byte* weights;
  const float *bias, *residual;
  float* y;
  /// x in panels of rows, two bytes an element, and its scales as [panel][span][row of the panel].
  std::byte* rounded;
  float* factors;
};

/// A part of y that one thread computes.
struct Block {
  std::int64_t first_row, rows, first_n;
};

struct Method {
  /// A block has whole panels.
  std::int64_t panel_rows, most_block_rows, width;
  /// Fills one panel of `rounded` and `factors`. Rows past the end repeat the last.
  void (*round)(const Operands& in, std::int64_t panel);
  void (*multiply)(const Operands& in, Block block);
};

/// Null unless the CPU has those instructions and the system lets this process use them.
const Method* by_amx();
const Method* by_avx512();
const Method* by_avx2();

/// What one unit of a span of x stands for, if its largest element is to be 32767.
[[gnu::always_inline]] inline float factor_of(const float* x, std::int64_t span) {
  // As integers, the magnitudes keep their order, and a NaN is the largest.
  auto largest = std::bit_cast<std::int32_t>(0x1p-100F);
  for (std::int64_t i = 0; i < span; ++i) largest = std::max(largest, std::bit_cast<std::int32_t>(x[i]) & 0x7fffffff);
  return std::bit_cast<float>(largest) / 32767;
}

/// Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
[[gnu::always_inline]] inline std::uint16_t round_to_16_bits(float x) {
  return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(x + 0x1.8p23F));
}

/// Writes a block's sums, which lie in rows of `width`, with the bias and the residual.
[[gnu::always_inline]] inline void store(const Operands& in, Block block, const float* sums, std::int64_t width) {
  const std::int64_t count = std::min(width, in.format.n - block.first_n);
  for (std::int64_t r = 0; r < block.rows; ++r) {
    const std::int64_t at = (block.first_row + r) * in.format.n + block.first_n;
    for (std::int64_t i = 0; i < count; ++i) {
      in.y[at + i] = sums[r * width + i] + (in.bias != nullptr ? in.bias[block.first_n + i] : 0) +
                     (in.residual != nullptr ? in.residual[at + i] : 0);
    }
  }
}

}  // namespace nibble::onednn::integers
