#include "graph/passes/attention_spellings.hpp"

#include <cmath>

#include "graph/primitives/attention.hpp"
#include "graph/primitives/matmul.hpp"
#include "graph/primitives/reduce.hpp"

namespace nibble::graph {
namespace {

/// Looks through a multiplication or a division by a number, which then joins `factor`.
Value unscaled(Value value, double& factor) {
  for (const std::string_view operation : {"Multiply", "Divide"}) {
    const auto [x, number] = with_scalar(value, operation);
    if (!x || !has_one_reader(x)) continue;
    factor *= operation == "Divide" ? 1 / number : number;
    return x;
  }
  return value;
}

bool is_usable(double factor) { return factor > 0 && std::isnormal(static_cast<float>(factor)); }

/// Fills in what makes `scores`, which are not masked yet.
bool match_scores(Value scores, AttentionMatch& match) {
  double scale = 1;
  if (!has_one_reader(scores)) return false;
  scores = unscaled(scores, scale);
  if (eltwise_of(scores, "Tanh") != nullptr && has_one_reader(scores->inputs[0])) {
    match.soft_cap = scale;
    if (!is_usable(match.soft_cap)) return false;
    scores = unscaled(scores->inputs[0], scale);
  }
  scores = unscaled(scores, scale);
  if (node_of<MatMul>(scores) == nullptr || scores->as<MatMul>()->transpose_a || !is_usable(scale)) return false;
  const Value right = scores->inputs[1];
  match.q = scores->inputs[0];
  match.k = scores->as<MatMul>()->transpose_b ? right
            : has_one_reader(right)           ? transposed_from(right, {0, 1, 3, 2})
                                              : Value{};
  match.scale = scale;
  return rank_of(match.q) == 4 && rank_of(match.k) == 4;
}

std::optional<AttentionMatch> match_spelled_out(Node& product) {
  const Value weights = product.inputs[0];
  if (product.as<MatMul>()->transpose_a || product.as<MatMul>()->transpose_b) return std::nullopt;
  if (node_of<Softmax>(weights) == nullptr || rank_of(weights) != 4 || (weights->as<Softmax>()->axis + 4) % 4 != 3 ||
      !has_one_reader(weights) || !has_one_reader(weights->inputs[0]))
    return std::nullopt;
  for (const auto& [scores, mask] : either_order(weights->inputs[0], "Add")) {
    AttentionMatch match{product.output(), {}, {}, product.inputs[1], mask};
    if (match_scores(scores, match)) return match;
  }
  return std::nullopt;
}

}  // namespace

std::optional<AttentionMatch> match_attention(Node& node) {
  if (!node.computed) return std::nullopt;
  if (node.as<MatMul>() != nullptr) return match_spelled_out(node);
  const Value scale = node.input(Attention::scale_input);
  if (node.as<Attention>() == nullptr || node.as<Attention>()->causal || (scale && !scalar_of(scale)))
    return std::nullopt;
  return AttentionMatch{node.output(),
                        node.inputs[0],
                        node.inputs[1],
                        node.inputs[2],
                        node.inputs[Attention::mask_input],
                        node.input(Attention::sinks_input),
                        scalar_of(scale)};
}

}  // namespace nibble::graph
