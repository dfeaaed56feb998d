#include "graph/passes/match.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/rms_norm.hpp"

namespace nibble::graph {
namespace {

bool is_square(Value value, Value x) {
  const Node* power = eltwise_of(value, "Power");
  if (power != nullptr) return power->inputs[0] == x && scalar_of(power->inputs[1]) == 2;
  return either_order(value, "Multiply")[0] == std::pair(x, x);
}

/// The epsilon, if `value` is mean(x^2 over the last axis) + epsilon.
std::optional<double> match_variance(Value value, Value x) {
  for (const auto& [mean, epsilon] : either_order(value, "Add")) {
    if (node_of<Reduce>(mean) == nullptr || !is_square(mean->inputs[0], x)) continue;
    const auto axis = scalar_of(mean->inputs[1]);
    const bool last_axis = axis == -1 || axis == rank_of(x) - 1;
    if (mean->as<Reduce>()->reduction == Reduction::mean && mean->as<Reduce>()->keep_dims && last_axis)
      return scalar_of(epsilon);
  }
  return std::nullopt;
}

/// The same, if `value` is that to the power of 1/2, or with `inverse` of -1/2.
std::optional<double> match_root(Value value, Value x, bool inverse) {
  if (const Node* root = eltwise_of(value, "Sqrt")) return inverse ? std::nullopt : match_variance(root->inputs[0], x);
  if (const Node* divide = eltwise_of(value, "Divide");
      divide != nullptr && inverse && scalar_of(divide->inputs[0]) == 1) {
    return match_root(divide->inputs[1], x, false);
  }
  const Node* power = eltwise_of(value, "Power");
  if (power == nullptr) return std::nullopt;
  if (inverse && scalar_of(power->inputs[1]) == -1) return match_root(power->inputs[0], x, false);
  return scalar_of(power->inputs[1]) == (inverse ? -0.5 : 0.5) ? match_variance(power->inputs[0], x) : std::nullopt;
}

std::pair<Value, std::optional<double>> match_norm(Value value) {
  if (const Node* divide = eltwise_of(value, "Divide"))
    return {divide->inputs[0], match_root(divide->inputs[1], divide->inputs[0], false)};
  for (const auto& [x, factor] : either_order(value, "Multiply")) {
    if (const auto epsilon = match_root(factor, x, true)) return {x, epsilon};
  }
  return {};
}

}  // namespace

void fuse_rms_norm(Graph& graph, const PassSettings& /*settings*/) {
  for (Node* node : graph.nodes()) {
    const Value last = node->output();
    const auto [x, epsilon] = match_norm(last);
    const std::int64_t width = width_of(x);
    if (!epsilon || *epsilon < 0 || width <= 0 || x.type() != DataType::f32 || rank_of(last) != rank_of(x)) continue;

    const auto replace = [&, input = x, own_epsilon = static_cast<float>(*epsilon)](Value old, const Tensor& weight) {
      Graph::replace(old, graph.add(old->name, RmsNorm(own_epsilon), {input, graph.constant(weight)}));
    };
    // The exporter merges norms of one input that differ only in their weights. Apart, each can join its reader.
    for (Node* reader : last->readers()) {
      for (const auto& [normalised, factor] : either_order(reader->output(), "Multiply")) {
        const Tensor weight = normalised == last ? row_constant(factor, width, rank_of(x)) : Tensor{};
        if (weight) replace(reader->output(), weight);
      }
    }
    replace(last, row_constant(graph.scalar(DataType::f32, 1), width, 0));
  }
}

}  // namespace nibble::graph
