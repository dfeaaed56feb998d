#include "graph/passes/match.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {
namespace {

using enum selector::FullyConnected::Input;

/// A product that nothing but perhaps a bias has joined.
bool is_plain_fc(Value value) {
  return node_of<FullyConnected>(value) != nullptr && value->as<FullyConnected>()->activation == nullptr;
}

const selector::Operation* activation_of(Value value) {
  if (node_of<Eltwise>(value) == nullptr || value->inputs.size() != 1 || value.type() != DataType::f32) return nullptr;
  const selector::Operation* operation = value->as<Eltwise>()->steps[0].operation;
  return operation->result == selector::Operation::Result::like_operands ? operation : nullptr;
}

void fuse_bias(Graph& graph, Node& add) {
  for (const auto& [fc, addend] : either_order(add.output(), "Add")) {
    if (!is_plain_fc(fc) || fc->inputs[bias_input] || !has_one_reader(fc)) continue;
    if (const Tensor bias = row_constant(addend, width_of(fc), rank_of(fc))) {
      std::vector<Value> inputs = fc->inputs;
      inputs[bias_input] = graph.constant(bias);
      return Graph::replace(add.output(), graph.add(fc->name, fc->primitive, inputs));
    }
  }
}

/// The weights of some columns of a product that nothing else needs. Exporters keep gate and up apart, or slice one
/// product in two.
std::optional<Weights> rows_for(Value value, const Columns& columns) {
  const Value fc = columns.source;
  if (!is_plain_fc(fc) || !has_one_reader(value) || !has_readers(fc, value == fc ? 1 : 2)) return std::nullopt;
  if (!has_one_reader(fc->inputs[weights_input]) || columns.count <= 0) return std::nullopt;
  return fc->inputs[weights_input]->as<Weights>()->rows(columns.first, columns.count);
}

Value interleaved_bias(Graph& graph, const std::array<Columns, 2>& sides) {
  if (!sides[0].source->inputs[bias_input] && !sides[1].source->inputs[bias_input]) return {};
  Tensor bias(DataType::f32, {2 * sides[0].count});
  for (std::size_t i = 0; i < bias.get_size(); ++i) {
    const Columns& side = sides[i % 2];
    if (const Value own = side.source->inputs[bias_input])
      bias.set_float(i, own->known.get_float(static_cast<std::size_t>(side.first) + i / 2));
  }
  return graph.constant(bias);
}

void fuse_gate(Graph& graph, Node& multiply) {
  for (const auto& [activated, up] : either_order(multiply.output(), "Multiply")) {
    FullyConnected fused;
    fused.activation = activation_of(activated);
    fused.gated = true;
    if (fused.activation == nullptr || !has_one_reader(activated)) continue;
    const std::array sides{columns_of(activated->inputs[0]), columns_of(up)};
    const auto gate_rows = rows_for(activated->inputs[0], sides[0]);
    const auto up_rows = rows_for(up, sides[1]);
    if (!gate_rows || !up_rows || !gate_rows->can_join(*up_rows) || sides[0].count != sides[1].count) continue;
    const Value x = sides[0].source->inputs[x_input];
    if (x != sides[1].source->inputs[x_input]) continue;
    const std::string& name = sides[0].source->name;
    const Value weights = graph.add(name + "/weights", gate_rows->joined_with(*up_rows, true), {});
    return Graph::replace(multiply.output(),
                          graph.add(name, fused, {x, weights, {}, interleaved_bias(graph, sides), {}, {}}));
  }
}

void fuse_activation(Graph& graph, Node& node) {
  FullyConnected fused;
  fused.activation = activation_of(node.output());
  const Value fc = node.input(0);
  if (fused.activation == nullptr || !is_plain_fc(fc) || !has_one_reader(fc)) return;
  Graph::replace(node.output(), graph.add(fc->name, fused, fc->inputs));
}

}  // namespace

void fuse_fc_activation(Graph& graph, const PassSettings& /*settings*/) {
  for (const auto rewrite : {fuse_bias, fuse_gate, fuse_activation}) {
    for (Node* node : graph.nodes()) {
      if (node->computed) rewrite(graph, *node);
    }
    graph.tidy();
  }
}

}  // namespace nibble::graph
