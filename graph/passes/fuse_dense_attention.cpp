#include <algorithm>

#include "graph/passes/dense.hpp"
#include "graph/passes/match.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/copies.hpp"
#include "graph/primitives/dense_attention.hpp"
#include "graph/primitives/shapes.hpp"

namespace nibble::graph {
namespace {

const std::vector<std::int64_t> heads_and_tokens_swapped{0, 2, 1, 3};

bool has_forced_kernel(const Node& node, const PassSettings& settings) {
  std::vector<std::string> forced = settings.selection.forced;
  const auto [first, end] = settings.forced_by_node.equal_range(node.name);
  for (auto entry = first; entry != end; ++entry) forced.push_back(entry->second);
  const auto is_forced = [&](std::string_view name) { return std::ranges::count(forced, name) > 0; };
  return is_forced("reference") || std::ranges::any_of(kernels(selector::Attention{}),
                                                       [&](const auto* kernel) { return is_forced(kernel->name); });
}

bool can_fuse(const Node& node, const PassSettings& settings) {
  if (node.as<Attention>() == nullptr || !node.computed || !node.shape || has_forced_kernel(node, settings))
    return false;
  if (node.input(Attention::sinks_input)) return false;
  selector::DenseAttention attention;
  attention.head_dim = node.shape->back();
  const auto fits = [&](Value value) { return rank_of(value) == 4 && width_of(value) == attention.head_dim; };
  return std::ranges::all_of(std::span(node.inputs).first(3), fits) &&
         kernels(attention).front()->accepts(attention, settings.selection.device);
}

/// The columns that hold the heads side by side, in a tensor with a row for each token.
std::optional<Columns> joined_heads(Value heads) {
  const Value split = transposed_from(heads, heads_and_tokens_swapped);
  if (rank_of(split) != 4) return std::nullopt;
  const Columns columns = columns_of(skip_views(split));
  const bool keeps_rows = columns.count > 0 && columns.count == product(*split->shape, 2, 4);
  const bool aligned = columns.first % width_of(heads) == 0 && width_of(columns.source) > 0;
  return keeps_rows && aligned ? std::optional(columns) : std::nullopt;
}

void fuse(Graph& graph, Node& node) {
  DenseAttention attention(node.as<Attention>()->causal);
  std::vector<Value> inputs;
  for (std::size_t i = 0; i < attention.sources.size(); ++i) {
    const std::optional<Columns> columns = joined_heads(node.inputs[i]);
    if (columns) attention.sources[i].first_head = columns->first / width_of(node.inputs[i]);
    inputs.push_back(columns ? columns->source : node.inputs[i]);
    attention.sources[i].repeats = i > 0 && inputs[i] == inputs[i - 1];
  }
  // Exporters give a mask of 0 where there is none.
  const Value mask = node.inputs[Attention::mask_input];
  const bool adds_nothing = scalar_of(mask) == 0 && mask.type() == DataType::f32;
  inputs.insert(inputs.end(), {adds_nothing ? Value{} : mask, node.inputs[Attention::scale_input], node.inputs[0],
                               node.inputs[1], node.inputs[2]});
  const Value fused = graph.add(node.name, attention, inputs);
  for (Node* reader : node.readers()) {
    if (transposed_from(reader->output(), heads_and_tokens_swapped)) Graph::replace(reader->output(), fused);
  }
  Graph::replace(node.output(),
                 graph.add(node.name + "/by_head", Transpose(), {fused, graph.integers(heads_and_tokens_swapped)}));
}

}  // namespace

void fuse_dense_attention(Graph& graph, const PassSettings& settings) {
  if (!is_dense_on_tensor_cores(graph, settings)) return;
  for (Node* node : graph.nodes()) {
    if (can_fuse(*node, settings)) fuse(graph, *node);
  }
}

}  // namespace nibble::graph
