#include <algorithm>

#include "graph/passes/match.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/rms_norm.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::graph {
namespace {

/// The input whose rows alone make the node's rows, if there is one.
std::optional<std::size_t> row_input(const Node& node) {
  if (node.users.size() != 1 || !node.shape || node.shape->size() != 3) return std::nullopt;
  if (node.as<RmsNorm>() != nullptr || (node.as<FullyConnected>() != nullptr && rank_of(node.inputs[1]) == 2)) return 0;
  if (node.as<Eltwise>() == nullptr) return std::nullopt;
  std::optional<std::size_t> found;
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (row_constant(node.inputs[i], node.shape->back(), 3)) continue;
    if (found || rank_of(node.inputs[i]) != 3) return std::nullopt;
    found = i;
  }
  return found;
}

}  // namespace

void slice_positions(Graph& graph, const PassSettings& /*settings*/) {
  if (graph.variables.empty() || graph.outputs.empty()) return;
  std::vector<Node*> tail{graph.outputs[0].node};
  if (rank_of(tail[0]->output()) != 3 || (*tail[0]->shape)[1] != dynamic) return;
  std::size_t input = 0;
  while (const auto next = row_input(*tail.back()->inputs[input].node)) {
    tail.push_back(tail.back()->inputs[input].node);
    input = *next;
  }
  Node& first = *tail.back();
  const Value start = graph.add("first_position", Parameter(DataType::i64, Shape{1}), {});
  graph.first_position = start.node;
  graph.inputs.push_back({{start->name}, DataType::i64, start.node, Tensor(DataType::i64, {1})});
  const Value stop = graph.integers({std::numeric_limits<std::int64_t>::max()});
  Graph::set_input(first, input,
                   graph.add(first.name + "/positions", Slice(),
                             {first.inputs[input], start, stop, graph.integers({1}), graph.integers({1})}));
  std::for_each(tail.rbegin(), tail.rend(), [](Node* node) { Graph::infer(*node); });
}

}  // namespace nibble::graph
