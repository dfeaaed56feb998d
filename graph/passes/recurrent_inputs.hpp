#pragma once

#include "graph/analysis/symbolic_graph.hpp"
#include "graph/passes/match.hpp"

/// Matches what exporters put around a recurrent layer: its state, and the copies that bring its operands into shape.
namespace nibble::graph {

/// A variable [batch, sizes...] that starts as zeros, and that one layer alone reads and replaces.
struct StateMatch {
  Node* read;
  Node* assign;
  /// The variable after any reordering by `beams`.
  Value past;
  Value beams;
  Shape sizes;
  /// What is assigned, without the views and idle broadcasts behind it. Nothing else reads it.
  Value next;
};

/// Finds the states of one graph, which must not change meanwhile.
class StateMatcher {
 public:
  StateMatcher(const Graph& graph, SymbolicGraph& steps);

  std::optional<StateMatch> match(Value past) const;

 private:
  SymbolicGraph& steps_;
  /// By variable.
  std::multimap<std::size_t, Node*> reads_, assigns_;
  /// A sequence's pages and states move together, so all variables must take the same beams.
  bool beams_agree_ = true;
};

/// Puts a StateSlots in the variable's place.
Value add_state_slots(Graph& graph, const StateMatch& match);

/// A tensor that has only copies of elements of `source` [batch, tokens, ...], each from its own token's row.
struct RowCopy {
  Value source;
  /// For each of a token's elements in order, its place in that row.
  std::vector<std::int64_t> columns;
};

/// Looks back through views, transposes, slices, joins and constant gathers. The tensor has the batch as its first
/// axis, the tokens as another, and `count` elements a token.
std::optional<RowCopy> match_row_copy(Value value, std::int64_t count, SymbolicGraph& steps);

/// [batch, before..., tokens, after...].
TermList step_shape(SymbolicGraph& steps, const Shape& before, const Shape& after);

/// The one node that needs the value's elements; else empty.
Value only_reader(Value value);

/// Whether it is a Slice of one axis from somewhere to its end.
bool is_tail(Value value, std::int64_t axis);

}  // namespace nibble::graph
