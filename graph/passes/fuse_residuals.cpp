#include <cmath>

#include "graph/passes/match.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/rms_norm.hpp"
#include "graph/primitives/slices.hpp"

namespace nibble::graph {
namespace {

using enum selector::FullyConnected::Input;
using Residual = RmsNorm::Residual;

bool is_plain_norm(Value value) {
  return node_of<RmsNorm>(value) != nullptr && value->as<RmsNorm>()->residual == Residual::none;
}

/// The addition moves into the node that makes one of its operands.
Value into_producer(Graph& graph, Value own, Value other) {
  if (!has_one_reader(own) || !may_match(own, other) || width_of(other) != width_of(own)) return {};
  if (is_plain_norm(own)) {
    return graph.add(own->name, RmsNorm(own->as<RmsNorm>()->epsilon, Residual::after),
                     {own->inputs[0], own->inputs[1], other});
  }
  if (node_of<FullyConnected>(own) == nullptr || own->inputs[residual_input] ||
      rank_of(own->inputs[weights_input]) != 2)
    return {};
  std::vector<Value> inputs = own->inputs;
  inputs[residual_input] = other;
  return graph.add(own->name, own->primitive, inputs);
}

/// The addition moves into an RMSNorm of its result, which then gives the sum too.
void into_norm(Graph& graph, Node& add) {
  if (!may_match(add.inputs[0], add.inputs[1])) return;
  for (Node* norm : add.readers()) {
    if (!is_plain_norm(norm->output())) continue;
    const Value fused = graph.add(norm->name, RmsNorm(norm->as<RmsNorm>()->epsilon, Residual::before),
                                  {add.inputs[0], norm->inputs[1], add.inputs[1]});
    Graph::replace(norm->output(), fused->output(0));
    return Graph::replace(add.output(), fused->output(1));
  }
}

/// The RMSNorm behind `value`, if it has just one reader and nothing but that addition has joined it.
const RmsNorm* private_norm(Value value, Residual residual) {
  const RmsNorm* norm = has_one_reader(value) ? value->as<RmsNorm>() : nullptr;
  return norm != nullptr && norm->residual == residual && norm->is_simple() ? norm : nullptr;
}

/// The sum of two RMSNorms moves into a third, which alone reads it.
void fuse_inner_norms(Graph& graph, Node& node) {
  const RmsNorm* outer = node.as<RmsNorm>();
  if (outer == nullptr || outer->residual != Residual::after || !outer->is_simple()) return;
  const Value sum = node.inputs[0];
  const RmsNorm* first = private_norm(sum, Residual::after);
  const RmsNorm* second = first != nullptr ? private_norm(sum->inputs[2], Residual::none) : nullptr;
  if (second == nullptr) return;
  const Value other = sum->inputs[2];
  RmsNorm fused = *outer;
  fused.inner_epsilons = {first->epsilon, second->epsilon};
  Graph::replace(node.output(), graph.add(node.name, fused,
                                          {sum->inputs[0], node.inputs[1], node.inputs[2], sum->inputs[1],
                                           other->inputs[0], other->inputs[1]}));
}

/// A factor on a layer's result moves into the RMSNorm that adds its residual, also past the slice of positions.
void fuse_factor(Graph& /*graph*/, Node& multiply) {
  const auto [operand, factor] = with_scalar(multiply.output(), "Multiply");
  const Value sum = node_of<Slice>(operand) != nullptr && has_one_reader(operand) ? operand->inputs[0] : operand;
  if (node_of<RmsNorm>(sum) == nullptr || !has_one_reader(sum) || !std::isfinite(factor)) return;
  const auto fused = std::make_shared<RmsNorm>(*sum->as<RmsNorm>());
  if (fused->residual != Residual::after || fused->factor != 1) return;
  fused->factor = static_cast<float>(factor);
  sum->primitive = fused;
  Graph::replace(multiply.output(), operand);
}

void fuse_addition(Graph& graph, Node& add) {
  if (eltwise_of(add.output(), "Add") == nullptr) return;
  for (const auto& [own, other] : either_order(add.output(), "Add")) {
    if (const Value fused = into_producer(graph, own, other)) return Graph::replace(add.output(), fused);
  }
  into_norm(graph, add);
}

}  // namespace

void fuse_residuals(Graph& graph, const PassSettings& /*settings*/) {
  for (const auto rewrite : {fuse_addition, fuse_inner_norms, fuse_factor}) {
    for (Node* node : graph.nodes()) {
      if (node->computed) rewrite(graph, *node);
    }
    graph.tidy();
  }
}

}  // namespace nibble::graph
