#pragma once

#include "graph/passes/match.hpp"

namespace nibble::graph {

/// softmax(cap(scale * q * k^T) + mask) * v, with q, k and v as [batch, heads, tokens, dim].
struct AttentionMatch {
  Value result, q, k, v;
  Value mask = {}, sinks = {};
  /// None for 1 / sqrt(dim).
  std::optional<double> scale = {};
  /// 0 for none.
  double soft_cap = 0;
};

/// Attention that ends in `node`, as one layer or spelled out in products and a softmax. It is not causal but for its
/// mask, and nothing else reads its scores or its weights.
std::optional<AttentionMatch> match_attention(Node& node);

}  // namespace nibble::graph
