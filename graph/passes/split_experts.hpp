#pragma once

#include "graph/graph.hpp"
#include "graph/primitives/remote_experts.hpp"

namespace nibble::graph {

/// The first and the end of the experts that this process holds, of so many.
using ExpertShare = std::function<std::pair<std::int64_t, std::int64_t>(std::int64_t experts)>;

/// Each mixture's products by expert become one RemoteExperts, which keeps only the share's weights. It runs after all
/// other passes, and fails unless the model has mixtures and all of them can be split.
void split_experts(Graph& graph, const ExpertShare& share, const std::shared_ptr<ExpertService>& service);

}  // namespace nibble::graph
