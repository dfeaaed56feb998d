#pragma once

#include "graph/analysis/symbolic_graph.hpp"
#include "graph/passes/match.hpp"

/// Matches what exporters put in front of an attention's queries, keys and values.
namespace nibble::graph {

/// Keys or values that are a variable with new rows appended, and then perhaps repeated for grouped heads.
struct CacheMatch {
  Node* read;
  Node* assign;
  /// The variable as attention sees it, after any reordering by `beams`.
  Value past;
  Value beams;
  /// [batch, heads, tokens, dim].
  Value new_rows;
  std::int64_t heads, dim;
};

std::optional<CacheMatch> match_cache(Value keys, std::int64_t query_heads, SymbolicGraph& steps);

/// x * cosines + rotate_half(x) * sines, on the first `dim` elements of each head.
struct RotationMatch {
  Value x, cosines, sines;
  std::int64_t dim;
};

std::optional<RotationMatch> match_rotation(Value rotated, SymbolicGraph& steps);

/// Heads [batch, heads, tokens, dim] as columns of a tensor [batch, tokens, width], perhaps normalised.
struct HeadsMatch {
  /// Without `first`, the heads as they were given.
  Value source;
  std::optional<std::int64_t> first = {};
  Value gamma = {};
  std::optional<float> epsilon = {};
};

HeadsMatch match_heads(Value heads, std::int64_t count, std::int64_t dim, bool takes_norm, SymbolicGraph& steps);

}  // namespace nibble::graph
