#pragma once

#include "graph/analysis/symbolic_graph.hpp"
#include "graph/passes/match.hpp"

/// What the spellings of a mixture of experts share: how experts are chosen, and what is added to their sum.
namespace nibble::graph {

/// Each token's weights and experts, [tokens, k] both.
struct Router {
  Value weights, experts;
  /// If they are a softmax's top k, or the softmax of the top k: the scores.
  Value scores = {};
  bool renormalise = false;
  /// With scores: a constant [experts], by which each expert's weight is then multiplied.
  Value factors = {};
};

/// The TopK along the experts that gives these indices; null if there is none. A token's experts then differ.
Node* top_k_of(Value indices);

/// `experts` must come from such a node.
Router match_router(Value weights, Value experts, SymbolicGraph& steps);

/// The additions that follow a mixture's sum, with nothing but views between them: of a shared expert, of the residual.
struct Additions {
  /// What the combine replaces: the last of them, or else the sum.
  Value result;
  std::vector<Value> addends = {};
  /// One more addend is the product of these: [tokens, width] and [tokens, 1].
  Value shared = {}, gate = {};
};

Additions match_additions(Value sum, SymbolicGraph& steps);

/// Takes a shared expert with a gate out of the addends, so that the combine multiplies the two.
void match_shared_expert(Additions& additions, SymbolicGraph& steps);

/// Adds the routing, if the router has scores. The result's experts are i32.
Router add_routing(Graph& graph, const std::string& name, Router router);

/// Adds the combine of `rows` and the addends. It is [tokens, width] without any, and else shaped as they are.
Value add_combine(Graph& graph, const std::string& name, Value rows, bool by_expert, const Router& router,
                  const Additions& additions);

/// Whether `value` is the sum over that one axis.
bool is_sum_over(Value value, std::int64_t axis, bool keep_dims);

/// Whether every element is that number, in a constant that may be broadcast, sliced and converted.
bool is_filled_with(Value value, double number);

/// Whether `value` has, in every step, the shape that `expected` makes of the shape of `reference`.
bool shaped(SymbolicGraph& steps, Value value, Value reference,
            const std::function<TermList(const TermList&)>& expected = std::identity{});

}  // namespace nibble::graph
