#pragma once

#include "graph/primitive.hpp"

namespace nibble::graph {

/// Runs one of `Graph::bodies` turn after turn.
///
/// The body's first input is the turn's number, and its variables carry values from one turn to the next. Its outputs
/// are collected from every turn, but with `has_condition` the last says whether to go on.
///
/// Inputs: the most turns (negative for no limit), whether to take the first, the body's other inputs, and the first
/// values of its first variables.
struct Loop final : Primitive {
  static constexpr std::size_t turns_input = 0, start_input = 1, first_data_input = 2;

  Loop(std::size_t body, bool has_condition) : body(body), has_condition(has_condition) {}
  std::string_view name() const override { return "loop"; }
  Needs needs() const override {
    return {.source = Needs::Source::loop, .index = body, .shapes_from_data = has_condition};
  }
  std::string details() const override { return "body " + std::to_string(body); }
  std::optional<Shape> output_shape(Operands /*in*/) const override { return Shape{0}; }
  Use use_of(std::size_t input) const override { return input < first_data_input ? Use::host_value : Use::data; }

  std::size_t body;
  bool has_condition;
};

/// What a loop leaves: a variable's last value, or with `stacked` an output of every turn along a new first axis.
/// Inputs: the loop, and the variable's first value if it has one.
struct LoopResult final : Primitive {
  /// `outline` is what is known of its shape before the loop has run.
  LoopResult(bool stacked, std::size_t index, DataType type, std::optional<Shape> outline)
      : stacked(stacked), index(index), type(type), outline(std::move(outline)) {}
  std::string_view name() const override { return "loop_result"; }
  Needs needs() const override { return {stacked ? Needs::Source::loop_stack : Needs::Source::loop_variable, index}; }
  std::vector<DataType> output_types(Operands /*in*/) const override { return {type}; }
  std::optional<Shape> output_shape(Operands /*in*/) const override { return outline; }
  Use use_of(std::size_t /*input*/) const override { return Use::shape; }

  bool stacked;
  std::size_t index;
  DataType type;
  std::optional<Shape> outline;
};

}  // namespace nibble::graph
