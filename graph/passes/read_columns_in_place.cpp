#include "graph/passes/match.hpp"
#include "graph/passes/recurrent.hpp"
#include "graph/primitives/recurrent.hpp"

namespace nibble::graph {
namespace {

template <class Layer>
void read_in_place(Node& node) {
  if (node.as<Layer>() == nullptr) return;
  const auto layer = std::make_shared<Layer>(*node.as<Layer>());
  for (std::size_t i = 0; i < layer->starts.size(); ++i) {
    if (rank_of(node.inputs[i]) != 3) continue;
    const Columns columns = columns_of(node.inputs[i]);
    layer->starts[i] += columns.first;
    Graph::set_input(node, i, columns.source);
  }
  node.primitive = layer;
}

}  // namespace

void read_columns_in_place(Graph& graph, const PassSettings& /*settings*/) {
  for (Node* node : graph.nodes()) {
    read_in_place<ShortConvolution>(*node);
    read_in_place<DeltaRule>(*node);
  }
}

}  // namespace nibble::graph
