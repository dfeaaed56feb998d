#include "graph/passes/page_kv_caches.hpp"

#include <algorithm>

#include "graph/primitives/attention.hpp"
#include "graph/primitives/recurrent.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::graph {
namespace {

std::size_t input_of(const Graph& graph, Value parameter) {
  return static_cast<std::size_t>(std::ranges::find(graph.inputs, parameter.node, &Port::node) - graph.inputs.begin());
}

std::size_t group_of(KvLayout& layout, std::int64_t window) {
  if (std::ranges::count(layout.windows, window) == 0) layout.windows.push_back(window);
  return static_cast<std::size_t>(std::ranges::find(layout.windows, window) - layout.windows.begin());
}

void page_attention(Node& layer, const Graph& graph, DataType storage, KvLayout& layout) {
  using enum selector::Attention::Input;
  selector::Attention fixed = layer.as<CachedAttention>()->fixed;
  const std::size_t group = group_of(layout, fixed.window);
  fixed.cache_type = storage;
  fixed.page_group = static_cast<std::int64_t>(group);
  layer.primitive = std::make_shared<CachedAttention>(fixed);
  layer.inputs.resize(inputs);
  if (fixed.padding) {
    layout.padding_input = input_of(graph, layer.inputs[mask_input]->inputs[0]);
    Graph::set_input(layer, mask_input, {});
  }
  layout.length_matters |= bool(layer.inputs[mask_input]);

  for (const Value value : {layer.inputs[k_cache_input], layer.inputs[v_cache_input]}) {
    const KvCache& cache = *value->as<KvCache>();
    layout.caches.emplace(cache.variable, KvLayout::Cache{{storage, cache.heads, cache.dim}, group, layer.part});
    if (value->inputs[1]) layout.beams_input = input_of(graph, value->inputs[1]);
    // Several layers may attend to one cache. Any other user reads its shape.
    layout.length_matters |=
        std::ranges::any_of(value->users, [](const Node* user) { return user->as<CachedAttention>() == nullptr; });
  }
}

void add_state(Value value, std::size_t part, const Graph& graph, KvLayout& layout) {
  const StateSlots& slots = *value->as<StateSlots>();
  const selector::KvFormat format = selector::state_format(element_count(slots.sizes));
  layout.caches.emplace(slots.variable, KvLayout::Cache{format, layout.state_group(), part, slots.sizes});
  if (value->inputs[1]) layout.beams_input = input_of(graph, value->inputs[1]);
}

}  // namespace

KvLayout page_kv_caches(Graph& graph, DataType storage) {
  KvLayout layout;
  std::vector<Node*> readers = graph.nodes();
  std::erase_if(readers, [](const Node* node) { return !node->primitive->needs().appends; });
  if (readers.empty()) return layout;

  const Value sizes = graph.add("step_sizes", Parameter(DataType::i64, Shape{3}), {});
  layout.sizes_input = graph.inputs.size();
  graph.inputs.push_back({{sizes->name}, DataType::i64, sizes.node, Tensor(DataType::i64, {3})});
  std::map<std::size_t, Value> steps;
  const auto give_step = [&](Node& reader, std::size_t input) {
    Value& step = steps[reader.part];
    if (!step) step = graph.add("step", KvStep(), {});
    step->part = reader.part;
    Graph::set_input(reader, input, step);
  };

  // Attention comes first, since the states' page group follows its own.
  for (Node* reader : readers) {
    if (reader->as<CachedAttention>() == nullptr) continue;
    page_attention(*reader, graph, storage, layout);
    give_step(*reader, CachedAttention::step_input);
    Graph::set_input(*reader, CachedAttention::sizes_input, sizes);
  }
  for (Node* reader : readers) {
    layout.needs_runs |= reader->as<CachedAttention>() == nullptr;
    if (reader->as<TokenPositions>() != nullptr) give_step(*reader, 0);
    if (const auto* layer = reader->as<RecurrentLayer>()) {
      add_state(reader->inputs[layer->slots_input], reader->part, graph, layout);
      give_step(*reader, layer->slots_input + 1);
      Graph::set_input(*reader, layer->slots_input + 2, sizes);
    }
  }
  return layout;
}

}  // namespace nibble::graph
