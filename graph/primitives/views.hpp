#pragma once

#include "graph/primitive.hpp"

namespace nibble::graph {

/// Gives its first input another shape, which the second describes.
struct ViewPrimitive : Primitive {
  Needs needs() const override { return {Needs::Source::first_input}; }
  Use use_of(std::size_t input) const override { return input == 0 ? Use::data : Use::host_value; }
  bool is_view(Operands /*in*/, const Shape& /*out*/) const override { return true; }
  bool runs_on_host() const override { return true; }
  void evaluate(Operands in, Tensor& out) const override { out = in[0].value.reshaped(out.get_shape()); }
  bool only_moves(std::size_t input) const override { return input == 0; }
};

/// One size may be -1, for what is left. With `special_zero`, 0 keeps the input's size at that place.
struct Reshape final : ViewPrimitive {
  explicit Reshape(bool special_zero) : special_zero(special_zero) {}
  std::string_view name() const override { return "reshape"; }
  std::optional<Shape> output_shape(Operands in) const override;

  bool special_zero;
};

/// Drops the given axes where their size is 1, or without any, all such axes.
struct Squeeze final : ViewPrimitive {
  std::string_view name() const override { return "squeeze"; }
  std::optional<Shape> output_shape(Operands in) const override;
};

struct Unsqueeze final : ViewPrimitive {
  std::string_view name() const override { return "unsqueeze"; }
  std::optional<Shape> output_shape(Operands in) const override;
};

}  // namespace nibble::graph
