// Exporters compute a mixture of experts densely: every expert for every token, weighted by a matrix [tokens, experts]
// that is zero but where the router scattered its top k.
#include <algorithm>

#include "graph/analysis/symbolic_graph.hpp"
#include "graph/passes/match.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/experts.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/scatter.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::graph {
namespace {

using enum selector::FullyConnected::Input;

struct Mixture {
  Node* sum;
  /// [experts, tokens, width]; and [tokens, k] both.
  Value rows, weights, experts;
  /// If the rows are a stack of products: those products, first to last, and the [tokens, K] that every expert is
  /// given.
  std::vector<Node*> products = {};
  Value tokens = {};
  /// If the weights and experts are a softmax's top k: its input.
  Value scores = {};
  bool renormalise = false;
  /// The addition of a residual that the sum is reshaped for.
  Value addition = {}, residual = {};
};

bool is_sum_over(Value value, std::int64_t axis, bool keep_dims) {
  if (node_of<Reduce>(value) == nullptr) return false;
  const auto given = scalar_of(value->inputs[1]);
  return value->as<Reduce>()->reduction == Reduction::sum && value->as<Reduce>()->keep_dims == keep_dims &&
         (given == axis || given == axis - rank_of(value->inputs[0]));
}

/// Whether `value` has, in every step, the shape that `expected` makes of the shape of `reference`.
bool shaped(SymbolicGraph& steps, Value value, Value reference,
            const std::function<TermList(const TermList&)>& expected = std::identity{}) {
  const auto& shape = steps.entry(*reference.node).shape;
  return shape && steps.has_shape(value, expected(*shape));
}

/// A token's experts must differ, or the scatter would keep one weight where the combine adds two.
Node* top_k_of(Value indices) {
  while (eltwise_of(indices, "Convert") != nullptr && bit_width(indices.type()) >= 32) indices = indices->inputs[0];
  const bool along_experts = node_of<TopK>(indices) != nullptr && (indices->as<TopK>()->axis + 2) % 2 == 1;
  return along_experts && indices.port == 1 && rank_of(indices) == 2 ? indices.node : nullptr;
}

void match_router(Mixture& mixture, SymbolicGraph& steps) {
  Node* top = top_k_of(mixture.experts);
  Value weights = mixture.weights;
  if (node_of<Slice>(weights) != nullptr && shaped(steps, weights, weights->inputs[0])) weights = weights->inputs[0];
  const Node* divide = eltwise_of(weights, "Divide");
  mixture.renormalise =
      divide != nullptr && is_sum_over(divide->inputs[1], 1, true) && divide->inputs[1]->inputs[0] == divide->inputs[0];
  const Node* softmax = node_of<Softmax>(top->inputs[0]);
  const bool of_top = (mixture.renormalise ? divide->inputs[0] : weights) == top->output(0) && top->as<TopK>()->largest;
  if (of_top && softmax != nullptr && (softmax->as<Softmax>()->axis + 2) % 2 == 1 && width_of(top->inputs[0]) <= 2048)
    mixture.scores = softmax->inputs[0];
}

void match_products(Mixture& mixture, SymbolicGraph& steps) {
  std::vector<Node*> products;
  Value value = mixture.rows;
  const auto stacked_product = [&](Value candidate) {
    return node_of<FullyConnected>(candidate) != nullptr && rank_of(candidate->inputs[weights_input]) == 3 &&
           has_one_reader(candidate);
  };
  for (; stacked_product(skip_views(value)) && shaped(steps, value, skip_views(value));
       value = products[0]->inputs[x_input]) {
    products.insert(products.begin(), skip_views(value).node);
  }
  const Node* repeat = node_of<Tile>(skip_views(value));
  if (products.empty() || repeat == nullptr || rank_of(repeat->inputs[0]) != 2) return;
  const std::int64_t experts = (*products[0]->inputs[weights_input]->shape)[0];
  const auto stack = [&](const TermList& tokens) {
    return TermList{steps.terms.integer(experts), tokens[0], tokens[1]};
  };
  if (integers_of(repeat->inputs[1]) != std::vector<std::int64_t>{experts, 1} ||
      !shaped(steps, value, repeat->inputs[0], stack))
    return;
  mixture.products = products;
  mixture.tokens = repeat->inputs[0];
}

void match_residual(Mixture& mixture, SymbolicGraph& steps) {
  for (Value value = mixture.sum->output(); has_one_reader(value) && skip_views(value).node == mixture.sum;) {
    const Value reader = value->readers()[0]->output();
    for (const auto& [own, other] : either_order(reader, "Add")) {
      if (own == value && shaped(steps, own, other) && node_of<Parameter>(other) == nullptr)
        mixture.addition = reader, mixture.residual = other;
    }
    value = reader;
  }
}

std::optional<Mixture> match_mixture(Node& sum, SymbolicGraph& steps) {
  if (!is_sum_over(sum.output(), 0, false) || sum.types[0] != DataType::f32) return std::nullopt;
  for (const auto& [rows, dense] : either_order(sum.inputs[0], "Multiply")) {
    const Value matrix = transposed_from(skip_views(dense), {1, 0});
    if (node_of<Scatter>(matrix) == nullptr || rank_of(rows) != 3) continue;
    const Node* fill = node_of<Broadcast>(matrix->inputs[0]);
    const Tensor zeros = constant_of(fill != nullptr ? fill->inputs[0] : matrix->inputs[0]);
    const auto axis = scalar_of(matrix->input(3));
    const Value experts = matrix->inputs[1];
    if (!zeros || std::ranges::any_of(zeros.to_floats(), [](double x) { return x != 0; }) || (axis != 1 && axis != -1))
      continue;
    if (matrix->as<Scatter>()->kind != Scatter::Kind::elements || matrix->as<Scatter>()->combine != nullptr) continue;
    if (top_k_of(experts) == nullptr || width_of(experts) < 1 || width_of(experts) > 256) continue;
    if (!shaped(steps, dense, rows,
                [&](const TermList& shape) {
                  return TermList{shape[0], shape[1], steps.terms.integer(1)};
                }) ||
        !shaped(steps, matrix, rows,
                [](const TermList& shape) {
                  return TermList{shape[1], shape[0]};
                }) ||
        !shaped(steps, experts, matrix,
                [&](const TermList& shape) {
                  return TermList{shape[0], steps.terms.integer(width_of(experts))};
                }) ||
        !shaped(steps, matrix->inputs[2], experts)) {
      continue;
    }
    Mixture mixture{&sum, rows, matrix->inputs[2], experts};
    match_router(mixture, steps);
    match_products(mixture, steps);
    match_residual(mixture, steps);
    return mixture;
  }
  return std::nullopt;
}

void rewrite(Graph& graph, Mixture mixture) {
  const std::string& name = mixture.sum->name;
  if (mixture.scores) {
    const Value routing =
        graph.add(name + "/routing", ExpertRouting(width_of(mixture.experts), mixture.renormalise), {mixture.scores});
    mixture.weights = routing->output(0);
    mixture.experts = routing->output(1);
  } else if (mixture.experts.type() != DataType::i32) {
    mixture.experts = graph.add(name + "/experts", Eltwise::convert(DataType::i32), {mixture.experts});
  }
  const bool routed = !mixture.products.empty();
  Value rows = routed ? mixture.tokens : mixture.rows;
  for (const Node* product : mixture.products) {
    std::vector<Value> inputs = product->inputs;
    inputs[x_input] = rows;
    inputs[experts_input] = mixture.experts;
    rows = graph.add(product->name, product->primitive, inputs);
  }
  const Value combined = graph.add(name, ExpertCombine(!routed),
                                   {rows, mixture.weights, routed ? Value{} : mixture.experts, mixture.residual});
  Graph::replace(mixture.addition ? mixture.addition : mixture.sum->output(), combined);
}

}  // namespace

void fuse_experts(Graph& graph, const PassSettings& /*settings*/) {
  const Node* attention_mask = nullptr;
  bool scatters = false;
  for (const Node* node : graph.nodes()) {
    if (node->as<KeyPadding>() != nullptr) attention_mask = node->inputs[0].node;
    scatters = scatters || node->as<Scatter>() != nullptr;
  }
  if (!scatters) return;
  SymbolicGraph steps(graph, attention_mask);
  std::vector<Mixture> mixtures;
  for (Node* node : graph.nodes()) {
    if (auto mixture = match_mixture(*node, steps)) mixtures.push_back(*mixture);
  }
  // Last to first, so that a rewrite also reaches the later ones that read its result.
  std::for_each(mixtures.rbegin(), mixtures.rend(), [&](const Mixture& mixture) { rewrite(graph, mixture); });
}

}  // namespace nibble::graph
