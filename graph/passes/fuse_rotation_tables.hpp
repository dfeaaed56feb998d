#pragma once

#include "graph/passes/passes.hpp"

namespace nibble::graph {

/// The four to six launches that turn positions into the cosines and sines for cached attention become one.
void fuse_rotation_tables(Graph& graph, const PassSettings& settings);

}  // namespace nibble::graph
