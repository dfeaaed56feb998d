#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kernel_selector/plan.hpp"

namespace nibble::selector {

/// How a weight matrix is arranged on the device. docs/kernels.md defines each.
enum class Layout : std::uint8_t { oi, osv16, osv32, osv64, mma };

inline constexpr std::array all_layouts{Layout::oi, Layout::osv16, Layout::osv32, Layout::osv64, Layout::mma};

std::string_view to_string(Layout layout);
Layout parse_layout(std::string_view name);
constexpr bool is_osv(Layout layout) { return layout != Layout::oi && layout != Layout::mma; }

/// A matrix W[n][k] = (code - zero point) * scale, or a stack of them, as it lies in its one device buffer.
struct WeightsFormat {
  DataType type = DataType::f32;
  std::int64_t n = 0;
  std::int64_t k = 0;
  /// The number of stacked matrices; 0 for a single one.
  std::int64_t experts = 0;
  /// The columns that share a scale and a zero point. It divides k.
  std::int64_t group = 0;
  /// f16 or f32; none for floating-point weights.
  std::optional<DataType> scale_type = {};
  /// u8 or f32; none if `zero` serves all. Zero points are stored plus `code_bias()`.
  std::optional<DataType> zero_type = {};
  float zero = 0;
  Layout layout = Layout::oi;

  /// What makes a signed code unsigned.
  int code_bias() const { return is_signed_integer(type) ? 1 << (bit_width(type) - 1) : 0; }
  std::int64_t groups() const { return k / group; }
  /// The outputs that are stored together.
  std::int64_t tile() const;
  /// The rows of one matrix and of the stack, and the columns, all with padding.
  std::int64_t expert_stride() const;
  std::int64_t rows() const;
  std::int64_t columns() const;
  std::int64_t scales_at() const;
  std::int64_t zeros_at() const;
  std::int64_t byte_size() const;
  /// The bytes of one matrix without any padding: what a product must read.
  std::int64_t payload_bytes() const;

  /// The most columns, up to the power of two `limit`, that always share a scale.
  std::int64_t span(std::int64_t limit) const;

  /// Describes everything but the layout.
  std::string key() const;

  bool operator==(const WeightsFormat&) const = default;
};

/// What the sixteen codes of a 4-bit type stand for.
std::vector<double> code_values(DataType type);
/// The same as the elements of a kernel's array.
std::string code_table(DataType type);

/// Whether the tensor-core kernels can make their operands from the codes' bits, without a table.
constexpr bool unpacks_by_bits(DataType type) {
  return !is_floating(type) || type == DataType::f4e2m1 || type == DataType::f8e4m3;
}

/// Why the matrix cannot take its layout; empty if it can.
std::string layout_refusal(const WeightsFormat& format);

/// The constants of cl_kernels/weights/weights.h, without and with the sizes.
void define_codes(Defines& defines, const WeightsFormat& format);
void define_weights(Defines& defines, const WeightsFormat& format);

/// Moves rows from `first_row` on into place. Input 0 is those rows, as `piece`; the output is the whole buffer.
Launch plan_reorder(const WeightsFormat& piece, const WeightsFormat& format, std::int64_t first_row,
                    const DeviceCaps& device);

}  // namespace nibble::selector
