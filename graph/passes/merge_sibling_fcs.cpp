#include <algorithm>

#include "graph/passes/match.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {
namespace {

using enum selector::FullyConnected::Input;

const Weights& weights_of(const Node* fc) { return *fc->inputs[weights_input]->as<Weights>(); }

bool is_mergeable(Node* node) {
  const auto* fc = node->as<FullyConnected>();
  if (fc == nullptr || fc->activation != nullptr || !node->shape || !has_one_reader(node->inputs[weights_input]))
    return false;
  // A mixture of experts is fused later, and cannot be if its products or its router are slices.
  const auto is_no_routing = [](const Node* reader) {
    return reader->as<TopK>() == nullptr && reader->as<Softmax>() == nullptr;
  };
  return weights_of(node).format.experts == 0 && all_readers(node->output(), is_no_routing);
}

void merge(Graph& graph, const std::vector<Node*>& siblings) {
  Weights weights = weights_of(siblings[0]);
  for (const Node* fc : std::span(siblings).subspan(1)) weights = weights.joined_with(weights_of(fc), false);
  std::vector<double> bias;
  bool has_bias = false;
  for (const Node* fc : siblings) {
    const Value own = fc->inputs[bias_input];
    has_bias = has_bias || own;
    for (std::int64_t i = 0; i < weights_of(fc).format.n; ++i)
      bias.push_back(own ? own->known.get_float(static_cast<std::size_t>(i)) : 0);
  }

  const std::string name = siblings[0]->name + "/merged";
  const Value merged =
      graph.add(name, FullyConnected(),
                {siblings[0]->inputs[x_input],
                 graph.add(name + "/weights", weights, {}),
                 {},
                 has_bias ? graph.constant(Tensor::from_floats(DataType::f32, {weights.format.n}, bias)) : Value{},
                 {},
                 {}});
  std::int64_t first = 0;
  for (Node* fc : siblings) {
    Graph::replace(fc->output(), add_column_slice(graph, fc->name, {merged, first, weights_of(fc).format.n}));
    first += weights_of(fc).format.n;
  }
}

}  // namespace

void merge_sibling_fcs(Graph& graph, const PassSettings& settings) {
  // The merged matrix is one buffer, and few enough parts that finding a row's is quick.
  constexpr std::size_t most_parts = 8;
  // Searching all would take quadratic time for thousands of products.
  constexpr std::size_t groups_searched = 16;
  for (const Node* source : graph.nodes()) {
    std::vector<std::vector<Node*>> groups;
    for (Node* fc : source->readers()) {
      if (!is_mergeable(fc) || fc->inputs[x_input].node != source) continue;
      const auto latest = std::span(groups).last(std::min(groups.size(), groups_searched));
      const auto group = std::ranges::find_if(latest, [&](const std::vector<Node*>& others) {
        if (others.size() == most_parts) return false;
        std::int64_t bytes = weights_of(fc).format.byte_size();
        for (const Node* other : others) bytes += weights_of(other).format.byte_size();
        return others[0]->inputs[x_input] == fc->inputs[x_input] && weights_of(others[0]).can_join(weights_of(fc)) &&
               2 * bytes <= settings.selection.device.max_allocation;
      });
      (group == latest.end() ? groups.emplace_back() : *group).push_back(fc);
    }
    for (const std::vector<Node*>& group : groups) {
      if (group.size() > 1) merge(graph, group);
    }
  }
}

}  // namespace nibble::graph
