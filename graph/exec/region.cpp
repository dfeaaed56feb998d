#include "graph/exec/region.hpp"

#include <algorithm>
#include <map>

namespace nibble::graph {
namespace {

bool is_view(const Node& node) { return node.primitive->needs().source == Needs::Source::first_input; }

/// Grows regions backwards from their last nodes.
class Finder {
 public:
  Finder(const Graph& graph, std::span<const Placement> placements)
      : nodes_(graph.nodes()), placements_(placements), reads_(nodes_.size()) {
    for (const Node* node : nodes_) {
      for (const auto readers : placements[node->index].device_readers)
        reads_[node->index] += static_cast<std::int64_t>(readers);
      if (placements[node->index].host) ++reads_[node->index];
    }
    for (const Port& port : graph.outputs) ++reads_[port.node->index];
    for (const Node* sink : graph.sinks) reads_[sink->index] += sink->primitive->needs().assigns ? 1 : 0;
  }

  std::vector<Region> find() {
    std::vector<Region> regions;
    for (std::size_t end = nodes_.size(); end > 0; --end) {
      const Node& last = *nodes_[end - 1];
      if (!can_join(last) || last.types.size() > 1) continue;
      Region region = grow(last);
      end = region.nodes.front()->index + 1;
      const auto attends = [](const Node* node) { return node->primitive->needs().appends; };
      if (region.nodes.size() > 1 && std::ranges::any_of(region.nodes, attends)) regions.push_back(std::move(region));
    }
    std::ranges::reverse(regions);
    return regions;
  }

 private:
  bool can_join(const Node& node) const {
    if (!placements_[node.index].runs_on_device() || !node.primitive->takes_rows(0)) return false;
    // A second output may be a routing's experts.
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Value input = node.inputs[i];
      if (input && input.port == 0 && node.primitive->takes_rows(i) && input.type() != DataType::f32) return false;
    }
    return node.types[0] == DataType::f32;
  }

  /// A node joins once all that read it have.
  Region grow(const Node& last) const {
    Region region;
    std::map<const Node*, std::int64_t> inside_reads;
    for (std::vector<const Node*> joining{&last}; !joining.empty();) {
      const Node* node = joining.back();
      joining.pop_back();
      if (!is_view(*node)) region.nodes.push_back(node);
      for (std::size_t i = 0; i < node->inputs.size(); ++i) {
        const Node* source = node->inputs[i].node;
        if (source == nullptr || !(is_view(*node) ? i == 0 : node->primitive->takes_rows(i))) continue;
        if (++inside_reads[source] == reads_[source->index] && (is_view(*source) || can_join(*source)))
          joining.push_back(source);
      }
    }
    std::ranges::sort(region.nodes, {}, &Node::index);
    return region;
  }

  std::vector<Node*> nodes_;
  std::span<const Placement> placements_;
  /// For each node, how often its outputs' elements are read.
  std::vector<std::int64_t> reads_;
};

}  // namespace

std::vector<Region> find_regions(const Graph& graph, std::span<const Placement> placements) {
  return Finder(graph, placements).find();
}

}  // namespace nibble::graph
