#include "graph/passes/expanded_weights.hpp"

#include <algorithm>
#include <set>

#include "base/text.hpp"
#include "graph/passes/match.hpp"
#include "graph/primitives/copies.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

/// Anything smaller is a table of settings.
constexpr std::int64_t least_weights = 256;

double expanded_bytes(const ExpandedWeights& weights) { return 4 * static_cast<double>(element_count(weights.shape)); }

/// The constant of codes that a conversion to f32 widens; null if there is none.
const Node* widened_codes(Node& node) {
  if (eltwise_of(node.output(), "Convert") == nullptr || node.types[0] != DataType::f32 || !node.computed)
    return nullptr;
  const auto takes_as_zero_points = [&](Node* reader) {
    return eltwise_of(reader->output(), "Subtract") != nullptr && reader->inputs[0].node != &node;
  };
  if (std::ranges::all_of(node.users, takes_as_zero_points)) return nullptr;
  Value value = node.inputs[0];
  while (node_of<ViewPrimitive>(value) != nullptr || node_of<CopyPrimitive>(value) != nullptr) value = value->inputs[0];
  const DataType type = value.type();
  const bool is_code = bit_width(type) <= 8 && type != DataType::boolean && type != DataType::f8e8m0;
  return is_code && node_of<Constant>(value) != nullptr && element_count(*value->shape) >= least_weights ? value.node
                                                                                                         : nullptr;
}

}  // namespace

std::string describe(const ExpandedWeights& weights) {
  return fmt::format("'{}' ({} {}) from {} to {}", printable(weights.name), to_string(weights.type),
                     to_string(weights.shape), size_text(static_cast<double>(byte_size(weights.type, weights.shape))),
                     size_text(expanded_bytes(weights)));
}

std::vector<ExpandedWeights> find_expanded_weights(const Graph& graph) {
  std::vector<ExpandedWeights> all;
  std::set<const Node*> seen;
  for (Node* node : graph.nodes()) {
    const Node* codes = widened_codes(*node);
    if (codes != nullptr && seen.insert(codes).second) all.push_back({codes->name, codes->types[0], *codes->shape});
  }
  std::ranges::stable_sort(all, std::greater(), expanded_bytes);
  return all;
}

std::string expansion_warning(std::span<const ExpandedWeights> all) {
  constexpr std::size_t most_named = 3;
  std::vector<std::string> named;
  for (const ExpandedWeights& weights : all.first(std::min(all.size(), most_named))) named.push_back(describe(weights));
  if (all.size() > most_named) {
    double bytes = 0;
    for (const ExpandedWeights& weights : all.subspan(most_named)) bytes += expanded_bytes(weights);
    named.push_back(fmt::format("and {} more to {}, which `nibble explain --json` lists", all.size() - most_named,
                                size_text(bytes)));
  }
  return "compressed weights are expanded to f32: " + join(named);
}

}  // namespace nibble::graph
