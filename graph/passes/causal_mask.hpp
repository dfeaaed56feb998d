#pragma once

#include "graph/analysis/symbolic_graph.hpp"

namespace nibble::graph {

/// A mask that shows a query the keys up to its own, and does nothing else.
struct CausalMask {
  /// Only so many of those keys, if it is not 0.
  std::int64_t window = 0;
  /// Only those that the attention mask marks with 1.
  bool padding = false;
};

/// The rule that a mask [batch or 1, 1, tokens, past + tokens] is proved to follow at every size.
std::optional<CausalMask> prove_causal_mask(Value mask, SymbolicGraph& graph);

}  // namespace nibble::graph
