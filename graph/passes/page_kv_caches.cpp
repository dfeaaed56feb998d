#include "graph/passes/page_kv_caches.hpp"

#include <algorithm>

#include "graph/primitives/attention.hpp"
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

}  // namespace

KvLayout page_kv_caches(Graph& graph, DataType storage) {
  using enum selector::Attention::Input;
  KvLayout layout;
  std::vector<Node*> layers = graph.nodes();
  std::erase_if(layers, [](const Node* node) { return node->as<CachedAttention>() == nullptr; });
  if (layers.empty()) return layout;

  std::map<std::size_t, Value> steps;
  const Value sizes = graph.add("step_sizes", Parameter(DataType::i64, Shape{2}), {});
  layout.sizes_input = graph.inputs.size();
  graph.inputs.push_back({{sizes->name}, DataType::i64, sizes.node, Tensor(DataType::i64, {2})});

  for (Node* layer : layers) {
    selector::Attention fixed = layer->as<CachedAttention>()->fixed;
    const std::size_t group = group_of(layout, fixed.window);
    fixed.cache_type = storage;
    fixed.page_group = static_cast<std::int64_t>(group);
    layer->primitive = std::make_shared<CachedAttention>(fixed);
    layer->inputs.resize(inputs);
    Value& step = steps[layer->part];
    if (!step) step = graph.add("step", KvStep(), {});
    step->part = layer->part;
    Graph::set_input(*layer, step_input, step);
    Graph::set_input(*layer, sizes_input, sizes);
    if (fixed.padding) {
      layout.padding_input = input_of(graph, layer->inputs[mask_input]->inputs[0]);
      Graph::set_input(*layer, mask_input, {});
    }
    layout.length_matters |= bool(layer->inputs[mask_input]);

    for (const Value value : {layer->inputs[k_cache_input], layer->inputs[v_cache_input]}) {
      const KvCache& cache = *value->as<KvCache>();
      layout.caches.emplace(cache.variable, KvLayout::Cache{{storage, cache.heads, cache.dim}, group, layer->part});
      if (value->inputs[1]) layout.beams_input = input_of(graph, value->inputs[1]);
      layout.length_matters |= value->users.size() > 1;
    }
  }
  return layout;
}

}  // namespace nibble::graph
