#include "graph/passes/layers.hpp"

#include <algorithm>
#include <numeric>

#include "graph/primitives/recurrent.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {
namespace {

using Source = Needs::Source;

Source source_of(const Node& node) { return node.primitive->needs().source; }

bool is_weights(const Node& node) {
  constexpr std::int64_t least_bytes = 4096;
  return node.as<Weights>() != nullptr || constant_bytes(node) >= least_bytes;
}

std::int64_t body_bytes(const Graph& body) {
  std::int64_t bytes = 0;
  for (const Node* node : body.nodes()) bytes += constant_bytes(*node);
  for (const Graph& inner : body.bodies) bytes += body_bytes(inner);
  return bytes;
}

/// Counts for more than all of a graph's tensors.
constexpr std::int64_t no_cut = std::int64_t{1} << 32;

/// For each node, how many tensors a cut before it would have to carry.
std::vector<std::int64_t> live_tensors(const std::vector<Node*>& nodes, const Layers& found) {
  std::vector<std::optional<std::pair<std::size_t, std::size_t>>> spans(nodes.size());
  for (std::size_t i = 0; i < found.end; ++i) {
    if (!found.flows[i]) continue;
    for (const Node* source : sources_of(*nodes[i])) {
      auto& span = spans[source->index];
      span = {span ? span->first : found.flows[source->index] ? source->index : i, i};
    }
  }
  std::vector<std::int64_t> live(nodes.size() + 1);
  for (const Node* node : nodes) {
    const bool stays = node->primitive->needs().stays() || source_of(*node) == Source::loop;
    const std::int64_t count = stays ? no_cut : found.flows[node->index] ? 1 : 0;
    if (const auto& span = spans[node->index]) live[span->first + 1] += count, live[span->second + 1] -= count;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  return live;
}

std::vector<std::size_t> find_anchors(const std::vector<Node*>& nodes, const Layers& found) {
  std::vector<std::size_t> read_state;
  std::vector<std::size_t> read_weights;
  std::vector<bool> is_state(nodes.size());
  for (std::size_t i = 0; i < found.end; ++i) {
    const std::vector<Node*> sources = sources_of(*nodes[i]);
    const bool reads = nodes[i]->primitive->needs().stays() || source_of(*nodes[i]) == Source::variable ||
                       std::ranges::any_of(sources, [&](const Node* source) { return is_state[source->index]; });
    is_state[i] = reads && !found.flows[i];
    if (!found.flows[i]) continue;
    if (reads) read_state.push_back(i);
    if (std::ranges::any_of(sources, [](const Node* source) { return is_weights(*source); })) read_weights.push_back(i);
  }
  if (read_state.empty()) return read_weights;
  if (!read_weights.empty() && read_weights.back() > read_state.back()) read_state.push_back(read_weights.back());
  return read_state;
}

std::vector<std::size_t> find_cuts(const std::vector<Node*>& nodes, const Layers& found) {
  const std::vector<std::int64_t> live = live_tensors(nodes, found);
  const std::vector<std::size_t> anchors = find_anchors(nodes, found);
  std::vector<std::size_t> narrowest;
  for (std::size_t i = 1; i < anchors.size(); ++i) {
    std::size_t best = anchors[i];
    for (std::size_t place = best; place > anchors[i - 1]; --place) best = live[place] < live[best] ? place : best;
    narrowest.push_back(best);
  }
  // One that is wider than its neighbour lies inside a layer.
  std::vector<std::size_t> cuts;
  for (std::size_t i = 0; i < narrowest.size(); ++i) {
    const auto beats = [&](std::size_t other) {
      return other < narrowest.size() && live[narrowest[other]] < live[narrowest[i]];
    };
    if (live[narrowest[i]] < no_cut && !beats(i - 1) && !beats(i + 1)) cuts.push_back(narrowest[i]);
  }
  return cuts;
}

}  // namespace

std::int64_t constant_bytes(const Node& node) {
  if (source_of(node) != Source::constant) return 0;
  const auto* weights = node.as<Weights>();
  return weights != nullptr ? weights->format.byte_size()
                            : static_cast<std::int64_t>(byte_size(node.types[0], *node.shape));
}

bool is_loop_result(const Node& node) {
  return source_of(node) == Source::loop_variable || source_of(node) == Source::loop_stack;
}

std::vector<Node*> sources_of(const Node& node) {
  if (is_loop_result(node)) return {node.inputs[0].node};
  std::vector<Node*> sources;
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.inputs[i] && node.primitive->use_of(i) == Primitive::Use::data) sources.push_back(node.inputs[i].node);
  }
  return sources;
}

Layers find_layers(const Graph& graph) {
  const std::vector<Node*> nodes = graph.nodes();
  Layers found{std::vector<bool>(nodes.size()), 0, {{}}};
  for (const Port& port : graph.outputs) found.end = std::max(found.end, port.node->index + 1);
  for (const Node* node : nodes) {
    const auto feeds = [&](const Node* source) { return found.flows[source->index] || is_weights(*source); };
    found.flows[node->index] =
        source_of(*node) == Source::loop || (node->computed && std::ranges::any_of(sources_of(*node), feeds));
  }
  for (const std::size_t cut : find_cuts(nodes, found)) found.layers.push_back({cut});

  auto layer = found.layers.begin();
  for (std::size_t i = 0; i < found.end; ++i) {
    if (layer + 1 != found.layers.end() && layer[1].first == i) ++layer;
    if (!found.flows[i]) continue;
    if (const Needs needs = nodes[i]->primitive->needs(); needs.source == Source::loop)
      layer->weights[nodes[i]] = body_bytes(graph.bodies[needs.index]);
    for (const Node* source : sources_of(*nodes[i])) {
      if (source_of(*source) == Source::constant) layer->weights[source] = constant_bytes(*source);
      if (source->as<KvCache>() != nullptr) layer->kv_elements_per_token += (*source->shape)[1] * (*source->shape)[3];
      if (const auto* slots = source->as<StateSlots>())
        layer->state_bytes += selector::state_format(element_count(slots->sizes)).page_bytes();
    }
  }
  return found;
}

}  // namespace nibble::graph
