#include <algorithm>
#include <map>

#include "graph/passes/dense.hpp"
#include "graph/passes/match.hpp"
#include "graph/primitives/convolution.hpp"
#include "graph/primitives/dense_attention.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/layer_norm.hpp"
#include "graph/primitives/views.hpp"
#include "kernel_selector/dense/narrow.hpp"

namespace nibble::graph {
namespace {

/// How a node takes a tensor as a matrix. A writer and a reader can share a narrow tensor if they agree on it.
struct Rows {
  std::int64_t width;
  bool channels_first = false;

  bool operator==(const Rows&) const = default;
};

bool has_dense_kernel(const Node& node, const PassSettings& settings) {
  if (const auto* convolution = node.as<Convolution>())
    return !convolution->grouped && is_served_by(node, "convolution_mma", settings);
  if (node.as<FullyConnected>() != nullptr) return is_served_by(node, "fc_dense_mma", settings);
  if (const auto* norm = node.as<LayerNorm>())
    return norm->first_axis == -1 && is_served_by(node, "layer_norm_mma", settings);
  return node.as<DenseAttention>() != nullptr && node.shape && node.shape->back() == selector::piece_terms;
}

std::optional<Rows> rows_written(const Node& node) {
  const Shape& shape = *node.shape;
  // A residual with more axes would move the channels.
  if (node.as<Convolution>() != nullptr)
    return rank_of(node.inputs[0]) == std::ssize(shape) ? std::optional(Rows{shape[1], true}) : std::nullopt;
  if (node.as<DenseAttention>() != nullptr) return Rows{element_count({shape[2], shape[3]})};
  const auto* fc = node.as<FullyConnected>();
  return fc != nullptr && fc->gated ? std::nullopt : std::optional(Rows{shape.back()});
}

std::optional<Rows> rows_read(const Node& node, std::size_t input) {
  const Rows rows{width_of(node.input(input))};
  if (const auto* attention = node.as<DenseAttention>())
    return attention->sources[input].first_head ? std::optional(rows) : std::nullopt;
  if (input != 0) return std::nullopt;
  if (node.as<Convolution>() != nullptr) return Rows{(*node.inputs[0]->shape)[1], true};
  const auto* fc = node.as<FullyConnected>();
  return fc != nullptr && !fc->norm_epsilon ? std::optional(rows) : std::nullopt;
}

template <class P, class Change>
void change_primitive(Node& node, Change change) {
  if (node.as<P>() == nullptr) return;
  auto changed = std::make_shared<P>(*node.as<P>());
  change(*changed);
  node.primitive = changed;
}

void set_narrow_input(Node& node, std::size_t input) {
  const auto set = [](auto& primitive) { primitive.forms.narrow_input = true; };
  change_primitive<Convolution>(node, set);
  change_primitive<FullyConnected>(node, set);
  change_primitive<DenseAttention>(node, [&](DenseAttention& attention) { attention.sources[input].narrow = true; });
}

void set_narrow_output(Node& node, bool also_wide) {
  const auto set = [&](auto& primitive) {
    primitive.forms.narrow_output = true;
    primitive.forms.wide_output = also_wide;
  };
  change_primitive<Convolution>(node, set);
  change_primitive<FullyConnected>(node, set);
  change_primitive<LayerNorm>(node, set);
  change_primitive<DenseAttention>(node, set);
  Graph::infer(node);
}

/// The views between `value` and its writer, repeated on another output of that writer.
Value through_views(Graph& graph, Value value, Value output) {
  std::vector<const Node*> views;
  for (; node_of<ViewPrimitive>(value) != nullptr; value = value->inputs[0]) views.push_back(value.node);
  std::for_each(views.rbegin(), views.rend(), [&](const Node* view) {
    std::vector<Value> inputs = view->inputs;
    inputs[0] = output;
    output = graph.add(view->name, view->primitive, inputs);
  });
  return output;
}

using Input = std::pair<Node*, std::size_t>;

struct Uses {
  std::vector<Input> narrow;
  bool wide = false;
};

}  // namespace

void keep_narrow(Graph& graph, const PassSettings& settings) {
  // A forced kernel is to be seen at work alone, and a dump to hold f32.
  const bool observed =
      !settings.selection.forced.empty() || !settings.forced_by_node.empty() || settings.dumps_tensors;
  if (observed || !is_dense_on_tensor_cores(graph, settings)) return;

  const std::vector<Node*> nodes = graph.nodes();
  std::vector<bool> dense(nodes.size());
  std::vector<Value> writers(nodes.size());
  std::vector<Uses> uses(nodes.size());
  for (Node* node : nodes) {
    const bool is_view = node->as<ViewPrimitive>() != nullptr;
    dense[node->index] = has_dense_kernel(*node, settings);
    writers[node->index] = is_view ? writers[node->inputs[0]->index] : node->output();
    for (std::size_t i = is_view ? 1 : 0; i < node->inputs.size() && node->computed; ++i) {
      if (!node->inputs[i] || node->primitive->use_of(i) == Primitive::Use::shape) continue;
      const Node& writer = *writers[node->inputs[i]->index].node;
      const auto rows = dense[writer.index] && dense[node->index] && i < 3 ? rows_read(*node, i) : std::nullopt;
      const bool keeps_positions = rows && (!rows->channels_first || node->inputs[i].node == &writer);
      if (keeps_positions && rows == rows_written(writer) && selector::fits_narrow(rows->width)) {
        uses[writer.index].narrow.emplace_back(node, i);
      } else {
        uses[writer.index].wide = true;
      }
    }
  }
  for (const Port& port : graph.outputs) uses[writers[port.node->index]->index].wide = true;

  for (Node* writer : nodes) {
    const Uses& own = uses[writer->index];
    if (!own.narrow.empty()) set_narrow_output(*writer, own.wide);
    for (const auto& [reader, input] : own.narrow) {
      set_narrow_input(*reader, input);
      if (own.wide) Graph::set_input(*reader, input, through_views(graph, reader->inputs[input], writer->output(1)));
    }
  }
}

}  // namespace nibble::graph
