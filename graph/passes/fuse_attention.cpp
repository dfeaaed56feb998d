#include <algorithm>
#include <cmath>

#include "graph/passes/attention_inputs.hpp"
#include "graph/passes/causal_mask.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/copies.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

struct Layer {
  Node* attention;
  CacheMatch keys, values;
  selector::Attention fixed = {};
  std::array<HeadsMatch, 3> heads = {};
  Value cosines = {}, sines = {};
  /// The transposition of the result to [batch, tokens, heads, dim], if that is all that reads it.
  Value transposed = {};
};

void match_sources(Layer& layer, SymbolicGraph& steps) {
  selector::Attention& fixed = layer.fixed;
  Value queries = layer.attention->inputs[0];
  Value keys = layer.keys.new_rows;
  const auto q = match_rotation(queries, steps);
  const auto k = match_rotation(keys, steps);
  if (q && k && q->cosines == k->cosines && q->sines == k->sines) {
    queries = q->x;
    keys = k->x;
    layer.cosines = q->cosines;
    layer.sines = q->sines;
    fixed.rotary_dim = q->dim;
  }
  layer.heads = {match_heads(queries, fixed.heads, fixed.head_dim, true, steps),
                 match_heads(keys, fixed.kv_heads, fixed.head_dim, true, steps),
                 match_heads(layer.values.new_rows, fixed.kv_heads, fixed.value_dim, false, steps)};
  fixed.q_epsilon = layer.heads[0].epsilon;
  fixed.k_epsilon = layer.heads[1].epsilon;
  fixed.geometry.q.start = layer.heads[0].first.value_or(0);
  fixed.geometry.k.start = layer.heads[1].first.value_or(0);
  fixed.geometry.v.start = layer.heads[2].first.value_or(0);
}

std::optional<Layer> match_layer(Node& node, SymbolicGraph& steps, std::map<Node*, std::optional<CausalMask>>& masks) {
  const auto& shape = steps.entry(*node.inputs[0].node).shape;
  const Value scale = node.inputs[Attention::scale_input];
  if (node.as<Attention>()->causal || !shape || shape->size() != 4 || (scale && !scalar_of(scale))) return std::nullopt;
  const std::int64_t heads = (*shape)[1]->integer().value_or(0);
  const auto keys = match_cache(node.inputs[1], heads, steps);
  const auto values = match_cache(node.inputs[2], heads, steps);
  if (!keys || !values || keys->heads != values->heads || keys->beams != values->beams || keys->read == values->read)
    return std::nullopt;
  if (heads <= 0 || *shape != TermList{steps.batch, (*shape)[1], steps.tokens, steps.terms.integer(keys->dim)})
    return std::nullopt;

  Layer layer{&node, *keys, *values, {0, heads, keys->heads, keys->dim, values->dim}};
  layer.fixed.geometry.scale = static_cast<float>(scale ? *scalar_of(scale) : 1 / std::sqrt(keys->dim));
  match_sources(layer, steps);
  if (const Value mask = node.inputs[Attention::mask_input]) {
    if (!masks.contains(mask.node)) masks[mask.node] = prove_causal_mask(mask, steps);
    if (const auto& rule = masks[mask.node]) {
      layer.fixed.causal = true;
      layer.fixed.window = rule->window;
      layer.fixed.padding = rule->padding;
    }
  }
  const Value reader = has_one_reader(node.output()) ? node.readers()[0]->output() : Value{};
  if (transposed_from(reader, {0, 2, 1, 3})) layer.transposed = reader;
  return layer;
}

/// The parameters and constants whose elements reach `value`.
std::vector<const Node*> value_sources(Value value) {
  std::vector<const Node*> sources;
  std::set<const Node*> seen;
  for (std::vector<const Node*> stack{value.node}; !stack.empty();) {
    const Node* node = stack.back();
    stack.pop_back();
    if (node == nullptr || !seen.insert(node).second) continue;
    if (node->inputs.empty()) sources.push_back(node);
    for (std::size_t i = 0; i < node->inputs.size(); ++i) {
      if (node->primitive->use_of(i) != Primitive::Use::shape) stack.push_back(node->inputs[i].node);
    }
  }
  return sources;
}

/// The layers that match if that parameter is the attention mask. All caches move in step, so all take the same beams.
std::vector<Layer> match_layers(const Graph& graph, const Node* attention_mask) {
  SymbolicGraph steps(graph, attention_mask);
  std::map<Node*, std::optional<CausalMask>> masks;
  std::vector<Layer> layers;
  for (Node* node : graph.nodes()) {
    const auto layer =
        node->as<Attention>() != nullptr && node->computed ? match_layer(*node, steps, masks) : std::nullopt;
    if (layer && (layers.empty() || layer->keys.beams == layers[0].keys.beams)) layers.push_back(*layer);
  }
  return layers;
}

Value add_cache(Graph& graph, const CacheMatch& match, DataType storage) {
  const KvCache cache(match.read->as<ReadValue>()->variable, storage, match.heads, match.dim);
  const Value value = graph.add(match.read->name, cache, {match.read->inputs[0], match.beams});
  Graph::replace(match.past, value);
  Graph::replace(match.read->output(), value);
  std::erase(graph.sinks, match.assign);
  return value;
}

Value side_by_side(Graph& graph, const HeadsMatch& heads) {
  if (heads.first) return heads.source;
  const Value by_token =
      graph.add(heads.source->name + "/by_token", Transpose(), {heads.source, graph.integers({0, 2, 1, 3})});
  return graph.add(heads.source->name + "/joined", Reshape(true), {by_token, graph.integers({0, 0, -1})});
}

void rewrite(Graph& graph, Layer layer, Value padding, DataType storage) {
  Node& old = *layer.attention;
  layer.fixed.cache_type = storage;
  const Value mask = !layer.fixed.causal ? old.inputs[Attention::mask_input] : layer.fixed.padding ? padding : Value{};
  const Value fused = graph.add(
      old.name, CachedAttention(layer.fixed),
      {side_by_side(graph, layer.heads[0]), side_by_side(graph, layer.heads[1]), side_by_side(graph, layer.heads[2]),
       add_cache(graph, layer.keys, storage), add_cache(graph, layer.values, storage), mask, layer.cosines, layer.sines,
       layer.heads[0].gamma, layer.heads[1].gamma});
  graph.sinks.push_back(fused.node);
  if (layer.transposed) Graph::replace(layer.transposed, fused);
  Graph::replace(old.output(), graph.add(old.name + "/by_head", Transpose(), {fused, graph.integers({0, 2, 1, 3})}));
}

}  // namespace

void fuse_attention(Graph& graph, const PassSettings& settings) {
  const std::vector<Node*> nodes = graph.nodes();
  const auto first = std::ranges::find_if(nodes, [](const Node* node) { return node->as<Attention>() != nullptr; });
  if (first == nodes.end() || graph.variables.empty()) return;

  std::vector<Node*> candidates;
  const std::vector<const Node*> sources = value_sources((*first)->inputs[Attention::mask_input]);
  for (const Port& port : graph.inputs) {
    if (rank_of(port.node->output()) == 2 && std::ranges::count(sources, port.node) > 0)
      candidates.push_back(port.node);
  }
  candidates.push_back(nullptr);
  for (Node* attention_mask : candidates) {
    const std::vector<Layer> layers = match_layers(graph, attention_mask);
    if (layers.empty()) continue;
    const Value padding =
        attention_mask != nullptr ? graph.add("key_padding", KeyPadding(), {attention_mask->output()}) : Value{};
    const DataType storage = settings.selection.precision == Precision::f32 ? DataType::f32 : DataType::f16;
    // Last to first, so that a layer's rewrite also reaches the later ones that read its result.
    std::for_each(layers.rbegin(), layers.rend(), [&](const Layer& layer) { rewrite(graph, layer, padding, storage); });
    return;
  }
}

}  // namespace nibble::graph
