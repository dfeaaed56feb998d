// Primitives that read the Step to tell its sequences apart, besides attention.
#include "graph/analysis/rules.hpp"
#include "graph/primitives/recurrent.hpp"

namespace nibble::graph {
namespace {

/// The state follows from earlier rows of the same operands in the same sequence, so the step's rows stand for it.
Rule layer_rule(SymbolicGraph& graph, const Node& node, const RecurrentLayer& layer) {
  const TermList& first = graph.shape(node.inputs[0]);
  require(first.size() >= 2 && first[1] == graph.tokens);
  return {{first[0], first[1], graph.terms.integer(layer.width)}, [&graph, &node, &layer](const TermList& at) {
            TermList operands{at[2]};
            for (std::size_t i = 0; i < layer.slots_input; ++i) {
              if (node.inputs[i])
                graph.take_in(operands, node.inputs[i], i < layer.starts.size() ? TermList{at[0], at[1]} : TermList{});
            }
            return graph.terms.fold(&node, operands, mentions::data);
          }};
}

}  // namespace

std::optional<Rule> recurrent_rule(SymbolicGraph& graph, const Node& node) {
  if (const auto* layer = node.as<RecurrentLayer>()) return layer_rule(graph, node, *layer);
  if (const auto* slots = node.as<StateSlots>()) {
    TermList shape = graph.integers(slots->sizes);
    shape.insert(shape.begin(), graph.batch);
    return Rule{shape, [&](const TermList& at) { return graph.terms.opaque(&node, 0, at, mentions::data); }};
  }
  if (node.as<TokenPositions>() == nullptr) return std::nullopt;
  return Rule{{graph.batch, graph.tokens}, [&](const TermList& at) { return graph.position(node, at[1]); }};
}

}  // namespace nibble::graph
