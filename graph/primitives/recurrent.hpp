#pragma once

#include "graph/primitive.hpp"
#include "kernel_selector/recurrent/recurrent.hpp"

namespace nibble::graph {

/// A variable [batch, sizes...] that starts as zeros, with each sequence's value in a slot of the pool. Inputs: as
/// KvCache's.
struct StateSlots final : Primitive {
  StateSlots(std::size_t variable, Shape sizes) : variable(variable), sizes(std::move(sizes)) {}
  std::string_view name() const override { return "state_slots"; }
  Needs needs() const override { return {Needs::Source::kv_cache, variable}; }
  std::optional<Shape> output_shape(Operands in) const override;
  Use use_of(std::size_t /*input*/) const override { return Use::shape; }

  std::size_t variable;
  Shape sizes;
};

/// A layer in which a row depends on the same row of its operands, and on its sequence's state, which it advances.
///
/// Its first inputs are the operands, each [batch, tokens, ...] or absent, of which a table names the columns; several
/// may be one tensor. Its last are a StateSlots, the step and the step's sizes. The output is [batch, tokens, width].
struct RecurrentLayer : Primitive {
  RecurrentLayer(std::size_t operands, std::size_t input_count, std::int64_t width)
      : starts(operands), slots_input(input_count - 3), width(width) {}
  Needs needs() const override { return {.appends = true}; }
  std::optional<Shape> output_shape(Operands in) const override;
  Use use_of(std::size_t input) const override { return input == slots_input + 2 ? Use::host_value : Use::data; }
  std::int64_t traffic(Operands in, const Shape& out) const override;

  /// For each operand, the column from which the table counts.
  std::vector<std::int64_t> starts;
  std::size_t slots_input;
  std::int64_t width;
};

/// Both take their rows and sources from the operands.
struct ShortConvolution final : RecurrentLayer {
  using enum selector::ShortConvolution::Input;

  explicit ShortConvolution(const selector::ShortConvolution& fixed)
      : RecurrentLayer(columns_input, inputs, fixed.channels), fixed(fixed) {}
  std::string_view name() const override { return "short_convolution"; }
  std::string details() const override;
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;

  selector::ShortConvolution fixed;
};

struct DeltaRule final : RecurrentLayer {
  using enum selector::DeltaRule::Input;

  explicit DeltaRule(const selector::DeltaRule& fixed)
      : RecurrentLayer(columns_input, inputs, fixed.heads * fixed.value_dim), fixed(fixed) {}
  std::string_view name() const override { return "delta_rule"; }
  std::string details() const override;
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;

  selector::DeltaRule fixed;
};

/// The position of each row in its text, as [batch, tokens]. Inputs: the step, and any tensor whose first two sizes are
/// those.
struct TokenPositions final : Primitive {
  explicit TokenPositions(DataType type) : type(type) {}
  std::string_view name() const override { return "token_positions"; }
  Needs needs() const override { return {.appends = true}; }
  std::vector<DataType> output_types(Operands /*in*/) const override { return {type}; }
  std::optional<Shape> output_shape(Operands in) const override { return Shape{in[1].shape[0], in[1].shape[1]}; }
  Use use_of(std::size_t input) const override { return input == 0 ? Use::data : Use::shape; }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;

  DataType type;
};

}  // namespace nibble::graph
