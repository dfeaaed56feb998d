#include "graph/passes/gates.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {
namespace {

using enum selector::FullyConnected::Input;

/// A product that nothing but perhaps a bias has joined.
bool is_plain_fc(Value value) {
  return node_of<FullyConnected>(value) != nullptr && value->as<FullyConnected>()->activation == nullptr;
}

const Weights& weights_of(Value fc) { return *fc->inputs[weights_input]->as<Weights>(); }

/// A row for each matrix of the product, or an empty tensor.
Tensor bias_for(Value fc, Value addend) {
  const std::int64_t experts = weights_of(fc).format.experts;
  const std::int64_t n = width_of(fc);
  Tensor shared = row_constant(addend, n, rank_of(fc));
  if (experts == 0) return shared;
  const Tensor own = shared ? shared : constant_of(addend);
  if (!shared && (!own || addend->shape != Shape{experts, 1, n})) return {};
  Tensor bias(DataType::f32, {experts * n});
  for (std::size_t i = 0; i < bias.get_size(); ++i) bias.set_float(i, own.get_float(i % own.get_size()));
  return bias;
}

void fuse_bias(Graph& graph, Node& add) {
  for (const auto& [fc, addend] : either_order(add.output(), "Add")) {
    if (!is_plain_fc(fc) || fc->inputs[bias_input] || !has_one_reader(fc)) continue;
    if (const Tensor bias = bias_for(fc, addend)) {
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
  return weights_of(fc).rows(columns.first, columns.count);
}

Value interleaved_bias(Graph& graph, const std::array<Columns, 2>& sides) {
  if (!sides[0].source->inputs[bias_input] && !sides[1].source->inputs[bias_input]) return {};
  const std::int64_t count = sides[0].count;
  Tensor bias(DataType::f32, {std::max<std::int64_t>(weights_of(sides[0].source).format.experts, 1) * 2 * count});
  for (std::size_t i = 0; i < bias.get_size(); ++i) {
    const Columns& side = sides[i % 2];
    const auto pair = static_cast<std::int64_t>(i / 2);
    const std::int64_t at = pair / count * width_of(side.source) + side.first + pair % count;
    if (const Value own = side.source->inputs[bias_input])
      bias.set_float(i, own->known.get_float(static_cast<std::size_t>(at)));
  }
  return graph.constant(bias);
}

/// For a gate and an up that are the even and the odd columns of one product, as the kernels want them.
Value with_alternating_rows(Graph& graph, const Gate& gate) {
  const auto even = alternate_columns_of(gate.gate);
  const auto odd = alternate_columns_of(gate.up);
  if (!even || !odd || even->first != 0 || odd->first != 1 || even->source != odd->source) return {};
  const Value fc = even->source;
  if (!is_plain_fc(fc) || !has_readers(fc, 2) || !has_one_reader(gate.gate) || !has_one_reader(gate.up)) return {};
  return graph.add(fc->name, gate.product(), fc->inputs);
}

Value with_joined_rows(Graph& graph, const Gate& gate) {
  const std::array sides{columns_of(gate.gate), columns_of(gate.up)};
  const auto gate_rows = rows_for(gate.gate, sides[0]);
  const auto up_rows = rows_for(gate.up, sides[1]);
  if (!gate_rows || !up_rows || !gate_rows->can_join(*up_rows) || sides[0].count != sides[1].count) return {};
  const Value x = sides[0].source->inputs[x_input];
  if (x != sides[1].source->inputs[x_input]) return {};
  const std::string& name = sides[0].source->name;
  const Value weights = graph.add(name + "/weights", gate_rows->joined_with(*up_rows, true), {});
  return graph.add(name, gate.product(), {x, weights, {}, interleaved_bias(graph, sides), {}, {}});
}

void fuse_gate(Graph& graph, Node& multiply) {
  for (const Gate& gate : match_gates(multiply.output())) {
    for (const auto rewrite : {with_alternating_rows, with_joined_rows}) {
      if (const Value fused = rewrite(graph, gate)) return Graph::replace(multiply.output(), fused);
    }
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
