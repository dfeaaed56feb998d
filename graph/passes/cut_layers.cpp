#include <algorithm>
#include <set>
#include <tuple>

#include "graph/passes/layers.hpp"
#include "graph/passes/passes.hpp"
#include "graph/primitives/transfer.hpp"

namespace nibble::graph {
namespace {

using Source = Needs::Source;

/// The recurrent states of four running sequences, and of the snapshots that every engine keeps.
constexpr std::int64_t usual_slots = 16;

/// Each layer's part, and whether the last part has room for what is left to it.
struct Filling {
  std::vector<std::size_t> parts;
  bool fits = true;
};

/// Fills the devices in order. `comfort`, from 0 to 1, is the share of the usual room that each keeps beside its
/// weights.
Filling fill(const std::vector<Layer>& layers, const PassSettings& settings, double comfort) {
  Filling filling;
  std::size_t part = 0;
  std::set<const Node*> held;
  double weights = 0;
  double kv = 0;
  for (auto layer = layers.begin(); layer != layers.end();) {
    for (const auto& [node, bytes] : layer->weights)
      weights += held.insert(node).second ? static_cast<double>(bytes) : 0;
    kv += static_cast<double>(layer->kv_elements_per_token) * settings.kv_bytes_per_element;
    kv += static_cast<double>(usual_slots * layer->state_bytes);
    const PassSettings::Part& own = settings.parts[part];
    const selector::DeviceCaps& device = own.selection.device;
    // As much as the KV pool leaves alone.
    const double working = static_cast<double>(device.global_memory) / (device.unified_memory ? 4 : 10);
    const bool fits = own.most_weights ? weights <= static_cast<double>(std::min(*own.most_weights, own.free_bytes))
                                       : weights + comfort * (working + kv) <= static_cast<double>(own.free_bytes);
    if (fits || part + 1 == settings.parts.size()) {
      filling.parts.push_back(part);
      filling.fits = fits;
      ++layer;
    } else {
      ++part, held.clear(), weights = kv = 0;
    }
  }
  return filling;
}

std::vector<std::size_t> most_comfortable(const std::vector<Layer>& layers, const PassSettings& settings) {
  constexpr int steps = 32;
  for (int step = steps;; --step) {
    Filling filling = fill(layers, settings, static_cast<double>(step) / steps);
    if (filling.fits || step == 0) return std::move(filling.parts);
  }
}

void place_flowing(const std::vector<Node*>& nodes, const Layers& found, const std::vector<std::size_t>& parts) {
  std::size_t layer = 0;
  for (Node* node : nodes) {
    if (layer + 1 < parts.size() && found.layers[layer + 1].first == node->index) ++layer;
    if (!found.flows[node->index]) continue;
    if (node->index < found.end && node->primitive->needs().source != Source::first_input) {
      node->part = parts[layer];
      continue;
    }
    for (const Node* source : sources_of(*node)) node->part = std::max(node->part, source->part);
  }
}

/// Each goes to the first part that reads it. The inputs stay on the first of all.
void place_others(const std::vector<Node*>& nodes, const Layers& found) {
  std::vector<std::optional<std::size_t>> first_reader(nodes.size());
  std::for_each(nodes.rbegin(), nodes.rend(), [&](Node* node) {
    const Needs needs = node->primitive->needs();
    const bool flows = found.flows[node->index];
    if (!flows && needs.source != Source::input) node->part = first_reader[node->index].value_or(0);
    const bool is_result = needs.source == Source::first_input && !needs.assigns;
    if (!flows && !is_result && !first_reader[node->index]) return;
    for (const Node* source : sources_of(*node))
      first_reader[source->index] = std::min(first_reader[source->index].value_or(node->part), node->part);
  });
}

/// A variable is read and assigned on one device.
void place_variables(Graph& graph) {
  std::set<std::size_t> placed;
  for (const bool assigns : {false, true}) {
    for (Node* node : graph.nodes()) {
      const Needs needs = node->primitive->needs();
      if (is_loop_result(*node)) node->part = node->inputs[0]->part;
      if (assigns ? !needs.assigns : needs.source != Source::variable && !needs.stays()) continue;
      if (placed.insert(needs.index).second) graph.variables[needs.index].part = node->part;
      node->part = graph.variables[needs.index].part;
    }
  }
}

/// What reads no elements, as a constant, is made again on the other device. All else is carried there.
Value bring(Graph& graph, Value value, std::size_t part) {
  const Source source = value->primitive->needs().source;
  const bool is_made = source == Source::constant || source == Source::kernels || source == Source::host;
  const bool again = is_made && sources_of(*value.node).empty();
  Node* brought = again ? graph.add(value->name, value->primitive, value->inputs).node
                        : graph.add(value->name, Transfer(), {value}).node;
  brought->part = part;
  return brought->output(again ? value.port : 0);
}

/// A part first takes in what was made before the tensor that it starts with, such as RoPE's tables. The host then
/// carries those while the device before is still busy.
void order_transfers(const std::vector<Node*>& transfers) {
  std::map<std::size_t, Node*> firsts;
  for (Node* transfer : transfers) {
    Node* first = firsts.try_emplace(transfer->part, transfer).first->second;
    if (transfer->inputs[0]->index < first->inputs[0]->index) first->inputs.push_back(transfer->output());
  }
}

}  // namespace

void cut_layers(Graph& graph, const PassSettings& settings) {
  const std::vector<Node*> nodes = graph.nodes();
  const Layers found = find_layers(graph);
  const std::vector<std::size_t> parts = most_comfortable(found.layers, settings);
  for (std::size_t part = 0; part < settings.parts.size(); ++part)
    graph.layers_by_part.push_back(std::ranges::count(parts, part));
  place_flowing(nodes, found, parts);
  place_others(nodes, found);
  place_variables(graph);

  std::map<std::tuple<const Node*, std::size_t, std::size_t>, Value> brought;
  std::vector<Node*> transfers;
  for (Node* node : nodes) {
    for (std::size_t i = 0; i < node->inputs.size() && node->computed; ++i) {
      const Value input = node->inputs[i];
      if (!input || input->part == node->part || node->primitive->use_of(i) != Primitive::Use::data) continue;
      Value& here = brought[{input.node, input.port, node->part}];
      if (!here) {
        here = bring(graph, input, node->part);
        if (here->as<Transfer>() != nullptr) transfers.push_back(here.node);
      }
      Graph::set_input(*node, i, here);
    }
  }
  order_transfers(transfers);
  // What needs no weights, such as RoPE's tables, can be queued while the last token is on its way back.
  for (const Node* transfer : transfers) {
    Node* source = transfer->inputs[0].node;
    if (source->part == 0 && !found.flows[source->index]) graph.early.push_back(source);
  }
}

}  // namespace nibble::graph
