#pragma once

#include "graph/passes/expert_routers.hpp"

namespace nibble::graph {

/// If `node` ends a mixture of experts as Granite's exports spell it: what replaces that by products by expert.
std::function<void(Graph&)> match_sorted_mixture(Node& node, SymbolicGraph& steps);

}  // namespace nibble::graph
