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

/// `keys` may have several readers, as where later layers attend to an earlier one's cache.
std::optional<CacheMatch> match_cache(Value keys, std::int64_t query_heads, SymbolicGraph& steps);

/// Heads as [batch, heads, tokens, dim], or with `by_token` as [batch, tokens, heads, dim].
struct Heads {
  Value value;
  bool by_token = false;
};

/// x * cosines + rotate_half(x) * sines, on the first `dim` elements of each head. The tables have the axes of x.
struct RotationMatch {
  Heads x;
  Value cosines, sines;
  std::int64_t dim;
  /// The tables are half as wide, and serve both halves.
  bool half_tables = false;
};

/// `rotated` is [batch, heads, tokens, dim].
std::optional<RotationMatch> match_rotation(Value rotated, SymbolicGraph& steps);

/// Heads as columns of a tensor [batch, tokens, width], perhaps normalised.
struct HeadsMatch {
  /// Without `first`, the heads as they were given.
  Heads source;
  std::optional<std::int64_t> first = {};
  /// From one head to the next.
  std::int64_t stride = 0;
  Value gamma = {};
  std::optional<float> epsilon = {};
};

/// For `split`, whose last axes hold `count` heads of `dim` elements, after any views. They may be parts of wider
/// heads.
std::optional<HeadsMatch> match_columns(Value split, std::int64_t count, std::int64_t dim, SymbolicGraph& steps);

/// The RMSNorms that the heads may pass through.
enum class HeadNorms : std::uint8_t { none, unweighted, any };

HeadsMatch match_heads(Heads heads, std::int64_t count, std::int64_t dim, HeadNorms norms, SymbolicGraph& steps);

}  // namespace nibble::graph
