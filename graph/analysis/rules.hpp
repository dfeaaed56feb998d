#pragma once

#include "base/fail.hpp"
#include "graph/analysis/symbolic_graph.hpp"
#include "graph/primitives/shapes.hpp"

/// The rules of SymbolicGraph, and what they share.
namespace nibble::graph {

using Rule = SymbolicGraph::Rule;

/// Each family gives none for a primitive of another, and fails on operands that it cannot follow.
std::optional<Rule> table_rule(SymbolicGraph& graph, const Node& node);
std::optional<Rule> movement_rule(SymbolicGraph& graph, const Node& node);
std::optional<Rule> indexing_rule(SymbolicGraph& graph, const Node& node);
std::optional<Rule> computation_rule(SymbolicGraph& graph, const Node& node);
std::optional<Rule> reduction_rule(SymbolicGraph& graph, const Node& node);
std::optional<Rule> recurrent_rule(SymbolicGraph& graph, const Node& node);

/// A rule spells out at most so many elements one by one.
inline constexpr std::int64_t most_unrolled = 8;

inline void require(bool holds) {
  if (!holds) fail("its operands do not fit");
}

inline TermList part(const TermList& all, std::size_t first, std::size_t end) {
  require(first <= end && end <= all.size());
  return {all.begin() + static_cast<std::ptrdiff_t>(first), all.begin() + static_cast<std::ptrdiff_t>(end)};
}

inline TermList first_of(const TermList& all, std::size_t count) { return part(all, 0, count); }

inline std::size_t axis_of(SymbolicGraph& graph, Value axis, std::size_t rank) {
  const std::vector<std::int64_t> given = graph.constants(axis);
  if (given.size() != 1) fail("it takes one axis");
  return normalise_axis(given[0], static_cast<std::int64_t>(rank));
}

}  // namespace nibble::graph
