#pragma once

#include "graph/graph.hpp"

namespace nibble::graph {

/// For a graph whose weights have been recognised, and whose constants have not been folded yet. The largest come
/// first.
std::vector<ExpandedWeights> find_expanded_weights(const Graph& graph);

/// Their name, and their size before and after.
std::string describe(const ExpandedWeights& weights);

/// One sentence, which names the largest few.
std::string expansion_warning(std::span<const ExpandedWeights> all);

}  // namespace nibble::graph
