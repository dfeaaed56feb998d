#include "base/fail.hpp"
#include "graph/passes/match.hpp"
#include "graph/primitives/convolution.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {

void choose_layouts(Graph& graph, const PassSettings& settings) {
  for (Node* node : graph.nodes()) {
    if (node->as<Weights>() == nullptr || !node->computed) continue;
    std::vector<selector::FullyConnected> users;
    selector::Context context = settings.parts.empty() ? settings.selection : settings.parts[node->part].selection;
    for (const Node* reader : node->readers()) {
      const auto [first, end] = settings.forced_by_node.equal_range(reader->name);
      for (auto entry = first; entry != end; ++entry) context.forced.push_back(entry->second);
      if (const auto* fc = reader->as<FullyConnected>()) {
        users.push_back(fc->describe(reader->operands(), dynamic, settings.selection.precision));
        users.back().forms = fc->forms;
      }
    }
    auto weights = std::make_shared<Weights>(*node->as<Weights>());
    weights->format.layout = node->users[0]->as<Convolution>() != nullptr ? selector::Layout::osv64
                             : settings.forced_layout                     ? *settings.forced_layout
                                                                          : selector::choose_layout(users, context);
    if (const std::string reason = layout_refusal(weights->format); !reason.empty()) {
      fail("the forced layout {} cannot hold the weights '{}': {}", to_string(weights->format.layout), node->name,
           reason);
    }
    node->primitive = weights;
  }
}

}  // namespace nibble::graph
