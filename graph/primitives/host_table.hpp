#pragma once

#include <functional>

#include "graph/primitive.hpp"

namespace nibble::graph {

/// A tensor that only the host can make: a table of positions or weights that follows from shapes, or a result whose
/// size depends on the data. The first `shape_inputs` inputs give only their shapes, and the others their values.
struct HostTable final : Primitive {
  using Make = std::function<Tensor(Operands)>;

  /// `outline` is what is known of its shape before its inputs are.
  HostTable(DataType type, std::optional<Shape> outline, std::size_t shape_inputs, Make make)
      : type(type), outline(std::move(outline)), shape_inputs(shape_inputs), make(std::move(make)) {}
  std::string_view name() const override { return "host_table"; }
  Needs needs() const override { return {Needs::Source::host}; }
  std::vector<DataType> output_types(Operands /*in*/) const override { return {type}; }
  std::optional<Shape> output_shape(Operands in) const override;
  Use use_of(std::size_t input) const override { return input < shape_inputs ? Use::shape : Use::host_value; }
  bool runs_on_host() const override { return true; }
  void evaluate(Operands in, Tensor& out) const override { out = make(in); }

  DataType type;
  std::optional<Shape> outline;
  std::size_t shape_inputs;
  Make make;
  /// It is [rank, count]: the index of each element of its input that is not 0.
  bool lists_non_zeros = false;
};

/// Fails beyond 2^24 elements, so that a few numbers in a file cannot ask for gigabytes.
void check_table(const Shape& shape);
/// Zeros to fill in, within that limit.
Tensor new_table(DataType type, const Shape& shape);

/// A shape as a tensor of i64.
Tensor shape_table(const Shape& shape);

}  // namespace nibble::graph
