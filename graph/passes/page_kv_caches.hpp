#pragma once

#include "graph/graph.hpp"
#include "graph/kv/kv_layout.hpp"

namespace nibble::graph {

/// The last pass. It puts the KV caches that attention has taken in into pages of `storage`, and has each attention
/// read the step, which also carries the padding.
KvLayout page_kv_caches(Graph& graph, DataType storage);

}  // namespace nibble::graph
