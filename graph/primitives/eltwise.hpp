#pragma once

#include "graph/primitive.hpp"
#include "kernel_selector/eltwise/eltwise.hpp"

namespace nibble::graph {

/// One elementwise operation, or after fusion an expression of them, on inputs that are broadcast together.
struct Eltwise final : Primitive {
  explicit Eltwise(std::vector<selector::Step> steps) : steps(std::move(steps)) {}

  /// One operation on operands of these types, which it checks.
  static Eltwise single(std::string_view operation, const std::vector<DataType>& types);
  static Eltwise convert(DataType type);

  bool is(std::string_view operation) const { return steps.size() == 1 && steps[0].operation->name == operation; }

  std::string_view name() const override { return "eltwise"; }
  std::string details() const override;
  std::vector<DataType> output_types(Operands /*in*/) const override { return {steps.back().type}; }
  std::optional<Shape> output_shape(Operands in) const override;
  bool runs_on_host() const override { return true; }
  void evaluate(Operands in, Tensor& out) const override;
  bool only_moves(std::size_t /*input*/) const override { return is("Convert"); }
  bool takes_rows(std::size_t /*input*/) const override { return true; }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;

  selector::Eltwise describe(Operands in, const Shape& out) const;

  std::vector<selector::Step> steps;
};

}  // namespace nibble::graph
