#include "graph/passes/match.hpp"
#include "graph/primitives/gather.hpp"
#include "graph/primitives/picking_eltwise.hpp"
#include "graph/primitives/shapes.hpp"

namespace nibble::graph {
namespace {

/// What that input takes of a larger tensor, if it is a gather of one constant index.
std::optional<selector::PickedInput> pick_for(const Node& node, std::size_t input) {
  const Value gather = node.inputs[input];
  if (node_of<Gather>(gather) == nullptr || gather->as<Gather>()->batch_dims != 0 || rank_of(gather->inputs[1]) != 0)
    return std::nullopt;
  // Integers and vectors may be part of a shape's computation, which stays on the host.
  if (gather.type() != DataType::f32 || rank_of(gather) < 2) return std::nullopt;
  const auto index = integers_of(gather->inputs[1]);
  const auto given_axis = integers_of(gather->inputs[2]);
  if (!index || !given_axis) return std::nullopt;
  const Shape& shape = *gather->inputs[0]->shape;
  const std::size_t axis = normalise_axis(given_axis->front(), std::ssize(shape));
  const std::int64_t size = shape[axis];
  const std::int64_t at = index->front();
  if (size == dynamic || at < -size || at >= size) return std::nullopt;
  return selector::PickedInput{input, axis, size, at < 0 ? at + size : at};
}

}  // namespace

void gather_in_place(Graph& graph, const PassSettings& /*settings*/) {
  for (Node* node : graph.nodes()) {
    if (node->as<Eltwise>() == nullptr || !node->computed) continue;
    std::vector<selector::PickedInput> picks;
    for (std::size_t i = 0; i < node->inputs.size(); ++i) {
      if (const auto pick = pick_for(*node, i)) picks.push_back(*pick);
    }
    if (picks.empty()) continue;
    for (const selector::PickedInput& pick : picks)
      Graph::set_input(*node, pick.input, node->inputs[pick.input]->inputs[0]);
    node->primitive = std::make_shared<PickingEltwise>(*node->as<Eltwise>(), picks);
  }
}

}  // namespace nibble::graph
