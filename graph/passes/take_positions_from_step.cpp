#include <algorithm>

#include "graph/analysis/text_flow.hpp"
#include "graph/passes/recurrent.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/range.hpp"
#include "graph/primitives/recurrent.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

/// By node: whether a shape depends on its elements, which the host must then compute.
std::vector<bool> find_host_values(const std::vector<Node*>& nodes) {
  std::vector<bool> on_host(nodes.size());
  std::for_each(nodes.rbegin(), nodes.rend(), [&](const Node* node) {
    for (std::size_t i = 0; i < node->inputs.size(); ++i) {
      const Primitive::Use use = node->primitive->use_of(i);
      if (node->inputs[i] &&
          (use == Primitive::Use::host_value || (use == Primitive::Use::data && on_host[node->index])))
        on_host[node->inputs[i]->index] = true;
    }
  });
  return on_host;
}

bool is_positions(const Node& node, SymbolicGraph& steps) {
  const SymbolicGraph::Entry& entry = steps.entry(node);
  if (node.as<Range>() == nullptr || !node.computed || entry.shape != TermList{steps.tokens}) return false;
  return (node.types[0] == DataType::i64 || node.types[0] == DataType::i32) &&
         entry.element == steps.terms.add(steps.past, steps.index(*entry.shape)[0]);
}

}  // namespace

void take_positions_from_step(Graph& graph, const PassSettings& /*settings*/) {
  const std::vector<Node*> nodes = graph.nodes();
  const auto attends = [](const Node* node) { return node->as<CachedAttention>() != nullptr; };
  // The length of a plain variable need not be that of the pages.
  const auto is_plain = [](const Node* node) { return node->primitive->needs().source == Needs::Source::variable; };
  if (find_input(graph, "position_ids") != nullptr || std::ranges::none_of(nodes, attends) ||
      std::ranges::any_of(nodes, is_plain)) {
    return;
  }
  SymbolicGraph steps(graph, find_input(graph, "attention_mask"));
  const auto rows = std::ranges::find_if(graph.inputs, [&](const Port& port) {
    const std::optional<TermList>& shape = steps.entry(*port.node).shape;
    return shape && shape->size() >= 2 && (*shape)[0] == steps.batch && (*shape)[1] == steps.tokens;
  });
  if (rows == graph.inputs.end()) return;
  const std::vector<bool> on_host = find_host_values(nodes);
  std::vector<Node*> ranges;
  std::ranges::copy_if(nodes, back_inserter(ranges),
                       [&](const Node* node) { return !on_host[node->index] && is_positions(*node, steps); });
  for (Node* range : ranges) {
    // The entries of a batch are all of one length.
    const Value all = graph.add(range->name, TokenPositions(range->types[0]), {{}, rows->node->output()});
    const Value first = graph.add(range->name + "/first", Slice(),
                                  {all, graph.integers({0}), graph.integers({1}), graph.integers({1})});
    Graph::replace(range->output(), graph.add(range->name + "/list", Reshape(false), {first, graph.integers({-1})}));
  }
}

}  // namespace nibble::graph
