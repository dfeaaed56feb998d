#include <algorithm>

#include "graph/passes/match.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/rms_norm.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

using enum selector::FullyConnected::Input;

bool multiplies(const Node* reader, Value x) {
  const auto* fc = reader->as<FullyConnected>();
  return fc != nullptr && !fc->norm_epsilon && reader->inputs[x_input] == x;
}

}  // namespace

void fuse_fc_norm(Graph& graph, const PassSettings& /*settings*/) {
  for (Node* norm : graph.nodes()) {
    if (norm->as<RmsNorm>() == nullptr) continue;
    Value normalised = norm->output();
    // A reshape that keeps the rows may come between; it then moves in front.
    Node* view = has_one_reader(normalised) ? node_of<ViewPrimitive>(norm->readers()[0]->output()) : nullptr;
    if (view != nullptr && width_of(view->output()) == width_of(normalised)) normalised = view->output();
    std::vector<Node*> readers = normalised->readers();
    if (readers.empty() ||
        !std::ranges::all_of(readers, [&](const Node* reader) { return multiplies(reader, normalised); }))
      continue;

    Value x = norm->inputs[0];
    if (normalised.node == view) {
      std::vector<Value> inputs = view->inputs;
      inputs[0] = x;
      x = graph.add(view->name, view->primitive, inputs);
    }
    // The last user is the quickest to take from a node.
    std::ranges::reverse(readers);
    for (Node* reader : readers) {
      auto fused = std::make_shared<FullyConnected>(*reader->as<FullyConnected>());
      fused->norm_epsilon = norm->as<RmsNorm>()->epsilon;
      reader->primitive = fused;
      Graph::set_input(*reader, x_input, x);
      Graph::set_input(*reader, gamma_input, norm->inputs[1]);
    }
  }
}

}  // namespace nibble::graph
