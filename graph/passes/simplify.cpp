#include <algorithm>

#include "graph/passes/match.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/matmul.hpp"
#include "graph/primitives/pool.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {
namespace {

Value without_whole_slice(Graph& /*graph*/, Node& node) {
  if (node.as<SlicePrimitive>() == nullptr || !node.shape || node.shape != node.inputs[0]->shape) return {};
  const auto cut = node.as<SlicePrimitive>()->cut(node.operands());
  return std::ranges::all_of(cut->ranges, &AxisRange::whole) ? node.inputs[0] : Value{};
}

Value without_empty_parts(Graph& graph, Node& node) {
  if (node.as<Concat>() == nullptr || !node.shape) return {};
  const std::size_t axis = normalise_axis(node.as<Concat>()->axis, std::ssize(*node.shape));
  std::vector<Value> parts = node.inputs;
  std::erase_if(parts, [&](Value part) { return (*part->shape)[axis] == 0; });
  if (parts.empty() || std::ranges::count(parts, parts[0]) != std::ssize(parts)) return {};
  if (parts.size() == 1) return parts[0];
  // Copies of one tensor take one launch as a tile.
  std::vector<std::int64_t> repeats(node.shape->size(), 1);
  repeats[axis] = std::ssize(parts);
  return graph.add(node.name, Tile(), {parts[0], graph.integers(repeats)});
}

/// A product over one term is elementwise, and so can fuse with its neighbours.
Value as_outer_product(Graph& graph, Node& node) {
  const auto* matmul = node.as<MatMul>();
  if (matmul == nullptr || matmul->transpose_a || matmul->transpose_b) return {};
  const Value a = node.inputs[0];
  const Value b = node.inputs[1];
  if (rank_of(a) < 2 || rank_of(b) < 2 || width_of(a) != 1 || b->shape->rbegin()[1] != 1) return {};
  return graph.add(node.name, Eltwise::single("Multiply", {a.type(), b.type()}), {a, b});
}

/// Every row number that is in range survives the narrowing that exporters put in front of an embedding.
Value with_original_indices(Graph& graph, Node& node) {
  const Node* convert = node.as<Embedding>() != nullptr ? eltwise_of(node.inputs[1], "Convert") : nullptr;
  if (convert == nullptr || convert->types[0] != DataType::i32 || convert->inputs[0].type() != DataType::i64) return {};
  return graph.add(node.name, Embedding(), {node.inputs[0], convert->inputs[0]});
}

/// Exporters spell every MaxPool with a second output, for where the largest lie.
Value without_unused_indices(Graph& graph, Node& node) {
  if (node.as<Pool>() == nullptr || !node.as<Pool>()->index_type) return {};
  const auto takes_indices = [&](const Node* user) { return std::ranges::count(user->inputs, node.output(1)) > 0; };
  if (std::ranges::any_of(node.users, takes_indices)) return {};
  Pool pool = *node.as<Pool>();
  pool.index_type.reset();
  return graph.add(node.name, pool, node.inputs);
}

}  // namespace

void simplify(Graph& graph, const PassSettings& /*settings*/) {
  for (Node* node : graph.nodes()) {
    for (const auto rewrite :
         {without_whole_slice, without_empty_parts, as_outer_product, with_original_indices, without_unused_indices}) {
      if (const Value simpler = rewrite(graph, *node)) Graph::replace(node->output(), simpler);
    }
  }
}

}  // namespace nibble::graph
