#pragma once

#include "graph/passes/match.hpp"
#include "graph/primitives/fully_connected.hpp"

/// Matches the activations that can join a product.
namespace nibble::graph {

/// The operation behind `value` if it takes one f32 operand; else null.
const selector::Operation* activation_of(Value value);

/// activation(gate) * up, perhaps clamped. Nothing else reads what lies between those two and the result.
struct Gate {
  Value gate, up;
  const selector::Operation* activation;
  std::optional<selector::GateClamp> clamp = {};

  /// The product that computes it from rows that alternate between gate and up.
  FullyConnected product() const;
};

/// Each way in which `value` is one.
std::vector<Gate> match_gates(Value value);

}  // namespace nibble::graph
