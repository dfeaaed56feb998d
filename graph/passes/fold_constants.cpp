#include <algorithm>

#include "graph/passes/expanded_weights.hpp"
#include "graph/passes/match.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::graph {
namespace {

/// A node that would make this many more elements than it is given stays, and runs on the device.
constexpr std::int64_t most_new_elements = 1 << 20;

Tensor folded_value(const Node& node, std::int64_t& room) {
  if (!node.shape || !is_static(*node.shape) || node.types.size() != 1) return {};
  if (node.known) {
    const std::vector<std::int64_t> elements = node.known.to_integers();
    return std::ranges::count(elements, unknown) == 0 ? Tensor::from_integers(node.types[0], *node.shape, elements)
                                                      : Tensor{};
  }
  std::int64_t given = 0;
  for (const Value input : node.inputs) {
    if (input && node_of<Constant>(input) == nullptr) return {};
    if (input) given += element_count(*input->shape);
  }
  if (!node.primitive->runs_on_host() || element_count(*node.shape) > given + most_new_elements) return {};
  if (std::max(given, element_count(*node.shape)) > room) return {};
  room -= std::max(given, element_count(*node.shape));
  Tensor result(node.types[0], *node.shape);
  try {
    if (result.get_size() > 0) node.primitive->evaluate(node.operands(), result);
  } catch (const Error&) {
    rethrow_for(node);
  }
  return result;
}

}  // namespace

void fold_constants(Graph& graph, const PassSettings& /*settings*/) {
  graph.expanded_weights = find_expanded_weights(graph);
  for (Node* node : graph.nodes()) {
    if (node->as<Constant>() != nullptr) continue;
    Graph::infer(*node);
    if (const Tensor value = folded_value(*node, graph.folding_room))
      Graph::replace(node->output(), graph.constant(value, node->name));
  }
}

}  // namespace nibble::graph
