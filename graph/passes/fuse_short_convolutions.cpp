#include <algorithm>

#include "graph/analysis/text_flow.hpp"
#include "graph/passes/recurrent.hpp"
#include "graph/passes/recurrent_inputs.hpp"
#include "graph/primitives/convolution.hpp"
#include "graph/primitives/copies.hpp"
#include "graph/primitives/recurrent.hpp"
#include "graph/primitives/shapes.hpp"

namespace nibble::graph {
namespace {

using enum selector::ShortConvolution::Input;

struct Layer {
  Node* convolution;
  StateMatch state;
  selector::ShortConvolution fixed;
  std::array<std::optional<RowCopy>, columns_input> operands = {};
  /// [batch, channels, tokens].
  Value result = {};
};

/// Whether it is a plain convolution of each channel alone, along the one axis of a join with a state.
bool is_candidate(const Node* node) {
  const auto* convolution = node->as<Convolution>();
  if (convolution == nullptr || !node->computed || !convolution->grouped || convolution->transposed) return false;
  const Sliding& sliding = convolution->sliding;
  const auto all_are = [](const Shape& list, std::int64_t value) {
    return std::ranges::count(list, value) == std::ssize(list);
  };
  const bool unpadded =
      sliding.padding == Sliding::Padding::none ||
      (sliding.padding == Sliding::Padding::given && all_are(sliding.before, 0) && all_are(sliding.after, 0));
  const Value all = node->inputs[Convolution::x_input];
  return unpadded && all_are(sliding.strides, 1) && all_are(sliding.dilations, 1) &&
         !node->inputs[Convolution::residual_input] && node_of<Concat>(all) != nullptr && all->inputs.size() == 2 &&
         rank_of(all) == 3 && (all->as<Concat>()->axis + 3) % 3 == 2 && has_readers(all, 2);
}

/// Finds the operands of a product with `layer`'s input or result, which LFM2 has as gates.
void match_gates(Layer& layer, Value x, SymbolicGraph& steps) {
  const TermList shape = step_shape(steps, {layer.fixed.channels}, {});
  const auto copy_of = [&](Value value) {
    return steps.has_shape(value, shape) ? match_row_copy(value, layer.fixed.channels, steps) : std::nullopt;
  };
  const auto [left, right] = either_order(x, "Multiply")[0];
  layer.operands[before_input] = copy_of(right);
  layer.operands[x_input] = copy_of(layer.operands[before_input] ? left : x);
  const Value reader = only_reader(layer.result);
  for (const auto& [own, gate] : either_order(reader, "Multiply")) {
    if (own == layer.result && (layer.operands[after_input] = copy_of(gate))) layer.result = reader;
  }
}

std::optional<Layer> match_layer(Node& node, const StateMatcher& states, SymbolicGraph& steps) {
  const Value all = node.inputs[Convolution::x_input];
  const std::optional<StateMatch> state = states.match(all->inputs[0]);
  const Value filters = node.inputs[Convolution::filters_input];
  if (!state || !is_tail(state->next, 2) || state->next->inputs[0] != all || rank_of(filters) != 4) return std::nullopt;
  const std::int64_t channels = state->sizes[0];
  const std::int64_t kept = state->sizes[1];
  const std::int64_t taps = width_of(filters);
  TermList state_shape = steps.integers({0, channels, kept});
  state_shape[0] = steps.batch;
  if (filters->shape != Shape{channels, 1, 1, taps} || filters.type() != DataType::f32 || taps < 1 || taps - 1 > kept ||
      kept > selector::ShortConvolution::most_kept || !steps.has_shape(state->next, state_shape)) {
    return std::nullopt;
  }

  Layer layer{&node, *state, {channels, taps, kept}};
  layer.result = node.output();
  if (is_tail(only_reader(layer.result), 2)) layer.result = only_reader(layer.result);
  const TermList shape = step_shape(steps, {channels}, {});
  if (node.as<Convolution>()->activation != nullptr || !steps.has_shape(layer.result, shape) ||
      !steps.has_shape(all->inputs[1], shape)) {
    return std::nullopt;
  }
  layer.fixed.silu = eltwise_of(only_reader(layer.result), "Silu") != nullptr;
  if (layer.fixed.silu) layer.result = only_reader(layer.result);
  match_gates(layer, all->inputs[1], steps);
  return layer.operands[x_input] ? std::optional(layer) : std::nullopt;
}

void rewrite(Graph& graph, Layer layer) {
  const Node& old = *layer.convolution;
  std::vector<Value> operands(inputs);
  std::vector<std::int64_t> columns;
  for (std::size_t i = 0; i < layer.operands.size(); ++i) {
    if (layer.operands[i]) {
      operands[i] = layer.operands[i]->source;
      std::ranges::copy(layer.operands[i]->columns, back_inserter(columns));
    }
    columns.resize((i + 1) * static_cast<std::size_t>(layer.fixed.channels));
  }
  operands[columns_input] = graph.constant(Tensor::from_integers(DataType::i32, {std::ssize(columns)}, columns));
  operands[filters_input] = old.inputs[Convolution::filters_input];
  operands[bias_input] = old.inputs[Convolution::bias_input];
  operands[state_input] = add_state_slots(graph, layer.state);
  layer.fixed.before = bool(operands[before_input]);
  layer.fixed.after = bool(operands[after_input]);
  layer.fixed.bias = bool(operands[bias_input]);

  const Value fused = graph.add(old.name, ShortConvolution(layer.fixed), operands);
  graph.sinks.push_back(fused.node);
  if (const Value reader = only_reader(layer.result); transposed_from(reader, {0, 2, 1})) Graph::replace(reader, fused);
  Graph::replace(layer.result, graph.add(old.name + "/by_channel", Transpose(), {fused, graph.integers({0, 2, 1})}));
}

}  // namespace

void fuse_short_convolutions(Graph& graph, const PassSettings& /*settings*/) {
  const std::vector<Node*> nodes = graph.nodes();
  if (graph.variables.empty() || std::ranges::none_of(nodes, is_candidate)) return;
  SymbolicGraph steps(graph, find_input(graph, "attention_mask"));
  const StateMatcher states(graph, steps);
  std::vector<Layer> layers;
  for (Node* node : nodes) {
    if (auto layer = is_candidate(node) ? match_layer(*node, states, steps) : std::nullopt)
      layers.push_back(std::move(*layer));
  }
  // Last to first, so that a layer's rewrite also reaches the later ones that read its result.
  std::for_each(layers.rbegin(), layers.rend(), [&](const Layer& layer) { rewrite(graph, layer); });
}

}  // namespace nibble::graph
