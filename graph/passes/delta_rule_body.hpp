#pragma once

#include "graph/graph.hpp"

namespace nibble::graph {

/// Whether a loop's body is one token of the gated delta rule, as optimum-intel spells it. Its inputs are then the
/// turn, q, k and v as [batch, heads, tokens, 1, dim], and the decay's logarithm and the update's strength as [batch,
/// heads, tokens, 1]. Its variables are the state and the results of all tokens.
bool is_delta_rule_body(const Graph& body);

}  // namespace nibble::graph
