#pragma once

#include "graph/graph.hpp"

namespace nibble::graph {

/// Where a node's elements are needed.
struct Placement {
  bool device = false;
  bool host = false;
  /// The host can compute it from inputs and shapes, without reading the device.
  bool host_computable = false;
  /// Small and made of shapes, or only the host can make it: the host computes it, and uploads it if the device needs
  /// it.
  bool from_shapes = false;
  /// For each output, how many nodes read it on the device.
  std::vector<std::size_t> device_readers = {};

  bool runs_on_device() const { return device && !from_shapes; }
  /// A shape depends on it, so the host waits for the device to compute it.
  bool is_read_back() const { return host && !host_computable; }
};

/// For each node of a tidy graph, by its index.
std::vector<Placement> place_nodes(const Graph& graph);

}  // namespace nibble::graph
