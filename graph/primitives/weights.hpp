#pragma once

#include "graph/primitive.hpp"
#include "kernel_selector/weights/format.hpp"

namespace nibble::graph {

/// Codes, scales or zero points as the model stores them, addressed by the row and column of the matrix.
struct Table {
  Tensor values = {};
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  /// The columns that share an entry.
  std::int64_t group = 1;

  std::size_t index(std::int64_t row, std::int64_t column) const {
    return static_cast<std::size_t>(row * row_stride + column / group * column_stride);
  }
};

/// Some rows of a matrix in the model, or the same rows of each matrix in a stack.
struct WeightRows {
  Table codes, scales, zeros;
  std::int64_t first, count;
  /// The rows of one whole matrix.
  std::int64_t matrix_rows;
};

/// A weight matrix that stays compressed. Its shape is that of the values it stands for, [N, K] or [experts, N, K]; on
/// the device it is one buffer in `format`.
struct Weights final : Primitive {
  Weights(const selector::WeightsFormat& format, std::vector<WeightRows> parts)
      : format(format), parts(std::move(parts)) {}
  std::string_view name() const override { return "weights"; }
  Needs needs() const override { return {Needs::Source::constant}; }
  std::string details() const override { return format.key(); }
  std::vector<DataType> output_types(Operands /*in*/) const override { return {DataType::f32}; }
  std::optional<Shape> output_shape(Operands in) const override;

  /// Whether the two differ in nothing but their rows.
  bool can_join(const Weights& other) const;
  /// This matrix's rows followed by the other's, or alternating with them.
  Weights joined_with(const Weights& other, bool alternate) const;
  /// Rows [first, first + count) of a matrix of one part.
  Weights rows(std::int64_t first, std::int64_t count) const;
  /// Matrices [first, first + count) of a stack.
  Weights of_experts(std::int64_t first, std::int64_t count) const;
  /// A stack of matrices that have one format and the same number of parts.
  static Weights stack_of(const std::vector<Weights>& matrices);

  selector::WeightsFormat format;
  std::vector<WeightRows> parts;
  /// The rows of the two parts alternate.
  bool interleaved = false;
  /// The model stores each matrix of the stack on its own, so `parts` lists those of one after those of another.
  bool stored_apart = false;
  /// Known once the weights are uploaded.
  float largest_scale = 1;
};

/// Rows of a weight matrix, as f32. Inputs: the weights, the row numbers.
struct Embedding final : Primitive {
  std::string_view name() const override { return "embedding"; }
  std::optional<Shape> output_shape(Operands in) const override;
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;
  std::int64_t traffic(Operands in, const Shape& out) const override;
};

inline const Weights& weights_of(const Operand& operand) { return dynamic_cast<const Weights&>(*operand.producer); }

}  // namespace nibble::graph
