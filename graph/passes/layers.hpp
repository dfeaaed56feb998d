#pragma once

#include <map>

#include "graph/graph.hpp"

namespace nibble::graph {

/// The nodes between two places where a model may be cut. Usually that is one of its layers, or its head.
struct Layer {
  /// The index of its first node.
  std::size_t first = 0;
  /// The bytes of each constant that it reads, and of each loop's constants.
  std::map<const Node*, std::int64_t> weights = {};
  std::int64_t kv_elements_per_token = 0;
  /// Of its recurrent states in one slot.
  std::int64_t state_bytes = 0;
};

/// How a tidy graph's results flow through its weights.
struct Layers {
  /// By node: whether its elements depend on weights. The others, such as positions and masks, may go anywhere.
  std::vector<bool> flows;
  /// The nodes from here on serve only assignments.
  std::size_t end = 0;
  std::vector<Layer> layers;
};

/// A layer starts where the fewest tensors are alive between two nodes that read state. In a model without state, it is
/// between two nodes that read weights.
Layers find_layers(const Graph& graph);

/// What a constant takes on the device; 0 for any other node.
std::int64_t constant_bytes(const Node& node);

/// The inputs whose elements it reads on the device, and for a loop's result the loop.
std::vector<Node*> sources_of(const Node& node);
bool is_loop_result(const Node& node);

}  // namespace nibble::graph
