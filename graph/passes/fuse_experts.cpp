// Most exporters compute a mixture of experts densely: every expert for every token, weighted by a matrix [tokens,
// experts] that is zero but where the router scattered its top k. sorted_experts.cpp has Granite's spelling.
#include <algorithm>

#include "graph/passes/sorted_experts.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/scatter.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

using enum selector::FullyConnected::Input;

/// What every expert does to every token: stacks of products, and elementwise operations between them.
struct Stack {
  /// Each after those that it reads. All are [experts, tokens, width].
  std::vector<Node*> nodes = {};
  /// The Tile that gives every expert the tokens.
  Node* repeat = nullptr;
};

struct Mixture {
  Node* sum;
  /// [experts, tokens, width], where the tokens may take several axes.
  Value rows;
  Router router;
  Additions additions;
  std::optional<Stack> stack;
};

/// Looks through views that change nothing.
Value skip_idle_views(Value value, SymbolicGraph& steps) {
  return shaped(steps, value, skip_views(value)) ? skip_views(value) : value;
}

bool repeats_tokens(Value value, std::int64_t experts, SymbolicGraph& steps) {
  const Node* repeat = node_of<Tile>(skip_views(value));
  const auto stacked = [&](const TermList& tokens) {
    return TermList{steps.terms.integer(experts), tokens[0], tokens[1]};
  };
  return repeat != nullptr && rank_of(repeat->inputs[0]) == 2 &&
         integers_of(repeat->inputs[1]) == std::vector<std::int64_t>{experts, 1} &&
         shaped(steps, value, repeat->inputs[0], stacked);
}

/// Adds `value` and what it is made of.
bool collect(Value value, Stack& stack, SymbolicGraph& steps, std::size_t depth = 0) {
  constexpr std::size_t most_nodes = 24;
  if (std::ranges::count(stack.nodes, value.node) > 0) return true;
  if (std::max(depth, stack.nodes.size()) == most_nodes || rank_of(value) != 3) return false;
  if (node_of<FullyConnected>(value) != nullptr && rank_of(value->inputs[weights_input]) == 3) {
    const Value x = value->inputs[x_input];
    if (repeats_tokens(x, value->shape->front(), steps)) {
      if (stack.repeat == nullptr) stack.repeat = skip_views(x).node;
      if (stack.repeat->inputs[0] != skip_views(x)->inputs[0]) return false;
    } else if (!collect(skip_idle_views(x, steps), stack, steps, depth + 1)) {
      return false;
    }
  } else {
    const auto fits = [&](Value input) {
      return scalar_of(input) ||
             (shaped(steps, input, value) && collect(skip_idle_views(input, steps), stack, steps, depth + 1));
    };
    if (node_of<Eltwise>(value) == nullptr || !std::ranges::all_of(value->inputs, fits) || stack.nodes.empty())
      return false;
  }
  stack.nodes.push_back(value.node);
  return true;
}

/// The Scatter [tokens, experts] that `dense` is the transposition of, if it spreads a top k's weights among zeros.
Value scattered_weights(Value dense) {
  const Value matrix = transposed_from(skip_views(dense), {1, 0});
  if (node_of<Scatter>(matrix) == nullptr || !is_filled_with(matrix->inputs[0], 0)) return {};
  const auto axis = scalar_of(matrix->input(3));
  const Scatter& scatter = *matrix->as<Scatter>();
  if ((axis != 1 && axis != -1) || scatter.kind != Scatter::Kind::elements || scatter.combine != nullptr) return {};
  // A token's experts must differ, or the scatter would keep one weight where the combine adds two.
  const Value experts = matrix->inputs[1];
  return top_k_of(experts) != nullptr && width_of(experts) >= 1 && width_of(experts) <= 256 ? matrix : Value{};
}

std::optional<Mixture> match_mixture(Node& sum, SymbolicGraph& steps) {
  if (!is_sum_over(sum.output(), 0, false) || sum.types[0] != DataType::f32) return std::nullopt;
  for (const auto& [rows, dense] : either_order(sum.inputs[0], "Multiply")) {
    const Value matrix = scattered_weights(dense);
    if (!matrix || rank_of(rows) < 3 || !steps.entry(*rows.node).shape) continue;
    TermList shape = steps.shape(rows);
    const TermList flat{shape[0], steps.terms.product({shape.begin() + 1, shape.end() - 1}), shape.back()};
    shape.back() = steps.terms.integer(1);
    const Value experts = matrix->inputs[1];
    if (!steps.has_shape(dense, shape) || !steps.has_shape(matrix, {flat[1], flat[0]}) ||
        !steps.has_shape(experts, {flat[1], steps.terms.integer(width_of(experts))}) ||
        !shaped(steps, matrix->inputs[2], experts))
      continue;
    const bool is_view = steps.has_shape(skip_views(rows), flat);
    // The sum gets its shape back from that of the rows.
    if (rank_of(rows) > 3 && (!is_view || node_of<Reshape>(rows) == nullptr || rows->as<Reshape>()->special_zero))
      continue;
    Mixture mixture{&sum, rows, match_router(matrix->inputs[2], experts, steps), match_additions(sum.output(), steps),
                    Stack{}};
    if (!is_view || !has_one_reader(skip_views(rows)) || !collect(skip_views(rows), *mixture.stack, steps))
      mixture.stack.reset();
    return mixture;
  }
  return std::nullopt;
}

/// The same nodes for each token's own experts, [tokens, k, width].
Value add_routed(Graph& graph, const Stack& stack, Value experts) {
  std::map<const Node*, Value> routed;
  for (const Node* node : stack.nodes) {
    std::vector<Value> inputs = node->inputs;
    for (Value& input : inputs) {
      const Value source = skip_views(input);
      if (routed.contains(source.node)) input = routed.at(source.node);
      if (node_of<Tile>(source) != nullptr) input = source->inputs[0];
    }
    if (node->as<FullyConnected>() != nullptr) inputs[experts_input] = experts;
    routed[node] = graph.add(node->name, node->primitive, inputs);
  }
  return routed.at(stack.nodes.back());
}

void rewrite(Graph& graph, const Mixture& mixture) {
  const std::string& name = mixture.sum->name;
  const Router router = add_routing(graph, name, mixture.router);
  const bool has_more_axes = rank_of(mixture.rows) > 3;
  const Value rows = mixture.stack   ? add_routed(graph, *mixture.stack, router.experts)
                     : has_more_axes ? skip_views(mixture.rows)
                                     : mixture.rows;
  Value combined = add_combine(graph, name, rows, !mixture.stack, router, mixture.additions);
  if (has_more_axes && mixture.additions.addends.empty()) {
    const Value shape = graph.add(
        name + "/shape", Slice(),
        {mixture.rows->inputs[1], graph.integers({1}), graph.integers({rank_of(mixture.rows)}), graph.integers({1})});
    combined = graph.add(name + "/tokens", Reshape(false), {combined, shape});
  }
  Graph::replace(mixture.additions.result, combined);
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
  std::vector<std::function<void(Graph&)>> rewrites;
  // After attention a shared expert's gate stays a node, which the persistent decoder runs without a launch.
  bool follows_attention = false;
  for (Node* node : graph.nodes()) {
    if (node->primitive->needs().appends) follows_attention = node->as<CachedAttention>() != nullptr;
    if (auto mixture = match_mixture(*node, steps)) {
      if (!follows_attention) match_shared_expert(mixture->additions, steps);
      rewrites.emplace_back([mixture](Graph& changed) { rewrite(changed, *mixture); });
    } else if (auto sorted = match_sorted_mixture(*node, steps)) {
      rewrites.push_back(std::move(sorted));
    }
  }
  // Last to first, so that a rewrite also reaches the later ones that read its result.
  std::for_each(rewrites.rbegin(), rewrites.rend(), [&](const auto& change) { change(graph); });
}

}  // namespace nibble::graph
