#pragma once

#include "graph/exec/placement.hpp"

namespace nibble::graph {

/// Nodes that pass rows to each other, attention among them, and of which nothing else reads any but the last. So one
/// kernel may serve them all, launched in the last one's place. They stay nodes of the graph, under their own names for
/// dumps and forcing, and run one by one where no such kernel does.
struct Region {
  /// In their order, without the views between them.
  std::vector<const Node*> nodes;
};

/// Each is as large as it can be, and lies wholly before or after any other.
std::vector<Region> find_regions(const Graph& graph, std::span<const Placement> placements);

}  // namespace nibble::graph
