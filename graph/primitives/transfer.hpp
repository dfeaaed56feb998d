#pragma once

#include "graph/primitive.hpp"

namespace nibble::graph {

/// Its input, which another part of the model has on another device. Any further inputs are the transfers that
/// come before it.
struct Transfer final : Primitive {
  std::string_view name() const override { return "transfer"; }
  Needs needs() const override { return {Needs::Source::other_part}; }
  std::optional<Shape> output_shape(Operands in) const override { return in[0].shape; }
  Use use_of(std::size_t input) const override { return input == 0 ? Use::data : Use::shape; }
  bool runs_on_host() const override { return true; }
  void evaluate(Operands in, Tensor& out) const override { out = in[0].value; }
  bool only_moves(std::size_t /*input*/) const override { return true; }
};

}  // namespace nibble::graph
