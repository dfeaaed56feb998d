#include "graph/exec/placement.hpp"

#include <algorithm>

namespace nibble::graph {

using Source = Needs::Source;
using Use = Primitive::Use;

std::vector<Placement> place_nodes(const Graph& graph) {
  constexpr std::int64_t most_uploaded_elements = 64;
  const std::vector<Node*> nodes = graph.nodes();
  std::vector<Placement> placements(nodes.size());
  for (const Node* node : nodes) {
    Placement& own = placements[node->index];
    own.device_readers.resize(node->types.size());
    const Source source = node->primitive->needs().source;
    const std::int64_t count = node->shape ? element_count(*node->shape) : dynamic;
    own.host_computable = node->primitive->runs_on_host() || source == Source::input;
    own.from_shapes = node->primitive->runs_on_host() && count != dynamic && count <= most_uploaded_elements;
    for (std::size_t i = 0; i < node->inputs.size(); ++i) {
      if (!node->inputs[i] || node->primitive->use_of(i) == Use::shape) continue;
      own.host_computable = own.host_computable && placements[node->inputs[i]->index].host_computable;
      own.from_shapes = own.from_shapes && placements[node->inputs[i]->index].from_shapes;
    }
    if (source == Source::host) own.host_computable = own.from_shapes = true;
  }

  for (const Port& port : graph.outputs) placements[port.node->index].device = true;
  for (const Node* sink : graph.sinks) placements[sink->index].device = true;
  std::for_each(nodes.rbegin(), nodes.rend(), [&](const Node* node) {
    Placement& own = placements[node->index];
    own.host = own.host || (own.device && own.from_shapes);
    own.device = own.device || own.is_read_back();
    for (std::size_t i = 0; i < node->inputs.size(); ++i) {
      const Value input = node->inputs[i];
      const Use use = node->primitive->use_of(i);
      if (!input || use == Use::shape) continue;
      Placement& source = placements[input->index];
      source.host = source.host || use == Use::host_value || (own.host && own.host_computable);
      if (use != Use::data || !own.runs_on_device()) continue;
      source.device = true;
      ++source.device_readers[input.port];
    }
  });
  return placements;
}

}  // namespace nibble::graph
