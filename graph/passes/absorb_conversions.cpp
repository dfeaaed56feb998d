#include <algorithm>

#include "graph/passes/match.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/experts.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/rms_norm.hpp"

namespace nibble::graph {
namespace {

/// The inputs that share a type with the node's floating-point outputs, if its kernels take any such type.
std::vector<std::size_t> typed_inputs(const Node& node) {
  if (node.as<RmsNorm>() != nullptr) return {0, 2, 4};
  if (node.as<ExpertCombine>() != nullptr) return {0, 3, 4};
  if (node.as<Reduce>() != nullptr || node.as<TopK>() != nullptr) return {0};
  return {};
}

Value narrow_source(Value value) {
  const Node* convert = eltwise_of(value, "Convert");
  return convert != nullptr && value.type() == DataType::f32 && is_floating(convert->inputs[0].type()) &&
                 bit_width(convert->inputs[0].type()) == 16
             ? convert->inputs[0]
             : Value{};
}

}  // namespace

void absorb_conversions(Graph& graph, const PassSettings& /*settings*/) {
  for (Node* node : graph.nodes()) {
    const Value first = typed_inputs(*node).empty() ? Value{} : narrow_source(node->inputs[0]);
    if (!first) continue;
    bool absorbs = true;
    std::vector<Value> inputs = node->inputs;
    for (const std::size_t i : typed_inputs(*node)) {
      if (!node->input(i)) continue;
      inputs[i] = narrow_source(inputs[i]);
      absorbs = absorbs && inputs[i] && inputs[i].type() == first.type();
    }
    // A result that anything reads as f32 must not pass through the narrow type.
    std::vector<Node*> conversions = node->readers();
    std::erase_if(conversions, [&](Node* reader) {
      return std::ranges::none_of(reader->inputs,
                                  [&](Value in) { return in.node == node && in.type() == DataType::f32; });
    });
    for (Node* reader : conversions)
      absorbs = absorbs && eltwise_of(reader->output(), "Convert") != nullptr && reader->types[0] == first.type();
    if (!absorbs) continue;

    const Value narrow = graph.add(node->name, node->primitive, inputs);
    for (Node* conversion : conversions)
      Graph::replace(conversion->output(), narrow->output(conversion->inputs[0].port));
    for (std::size_t port = 0; port < node->types.size(); ++port) {
      if (node->types[port] == narrow->types[port]) Graph::replace(node->output(port), narrow->output(port));
    }
  }
}

}  // namespace nibble::graph
