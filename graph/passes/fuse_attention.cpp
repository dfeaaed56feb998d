#include <algorithm>
#include <cmath>

#include "graph/passes/attention_inputs.hpp"
#include "graph/passes/attention_spellings.hpp"
#include "graph/passes/causal_mask.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/copies.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

struct Layer {
  AttentionMatch attention;
  CacheMatch keys, values;
  selector::Attention fixed = {};
  std::array<HeadsMatch, 3> heads = {};
  std::optional<RotationMatch> rotation = {};
  /// The transposition of the result to [batch, tokens, heads, dim], if that is all that reads it.
  Value transposed = {};
  /// With a gate: the product with it, and the factor that now has it.
  std::pair<Value, Value> gated = {};
};

void match_sources(Layer& layer, SymbolicGraph& steps) {
  selector::Attention& fixed = layer.fixed;
  Heads queries{layer.attention.q};
  Heads keys{layer.keys.new_rows};
  const auto q = match_rotation(queries.value, steps);
  const auto k = match_rotation(keys.value, steps);
  if (q && k && q->cosines == k->cosines && q->sines == k->sines && q->dim == k->dim) {
    queries = q->x;
    keys = k->x;
    layer.rotation = q;
    fixed.rotary_dim = q->dim;
  }
  const HeadNorms of_values = fixed.value_dim == fixed.head_dim ? HeadNorms::unweighted : HeadNorms::none;
  layer.heads = {match_heads(queries, fixed.heads, fixed.head_dim, HeadNorms::any, steps),
                 match_heads(keys, fixed.kv_heads, fixed.head_dim, HeadNorms::any, steps),
                 match_heads({layer.values.new_rows}, fixed.kv_heads, fixed.value_dim, of_values, steps)};
  fixed.q_epsilon = layer.heads[0].epsilon;
  fixed.k_epsilon = layer.heads[1].epsilon;
  fixed.v_epsilon = layer.heads[2].epsilon;
  const auto place_of = [](const HeadsMatch& heads) {
    return selector::Attention::Strides{heads.first.value_or(0), 0, heads.stride};
  };
  fixed.geometry.q = place_of(layer.heads[0]);
  fixed.geometry.k = place_of(layer.heads[1]);
  fixed.geometry.v = place_of(layer.heads[2]);
}

/// Qwen3-Next multiplies the result by the sigmoid of gates that lie between the queries.
void match_output_gate(Layer& layer, SymbolicGraph& steps) {
  if (!has_one_reader(layer.transposed)) return;
  const Value joined = layer.transposed->readers()[0]->output();
  if (skip_views(joined) != layer.transposed || !has_one_reader(joined)) return;
  const Value product = joined->readers()[0]->output();
  const HeadsMatch& queries = layer.heads[0];
  for (const auto& [own, sigmoid] : either_order(product, "Multiply")) {
    const auto& shape = steps.entry(*joined.node).shape;
    if (own != joined || eltwise_of(sigmoid, "Sigmoid") == nullptr || !shape || !steps.has_shape(sigmoid, *shape))
      continue;
    const auto gates = match_columns(sigmoid->inputs[0], layer.fixed.heads, layer.fixed.value_dim, steps);
    if (!gates || !queries.first || gates->source.value != queries.source.value || gates->stride != queries.stride)
      continue;
    layer.fixed.gate_offset = *gates->first - *queries.first;
    layer.gated = {product, joined};
  }
}

std::optional<Layer> match_layer(const AttentionMatch& attention, SymbolicGraph& steps,
                                 std::map<Node*, std::optional<CausalMask>>& masks) {
  const auto& shape = steps.entry(*attention.q.node).shape;
  if (!shape || shape->size() != 4) return std::nullopt;
  const std::int64_t heads = (*shape)[1]->integer().value_or(0);
  const auto keys = match_cache(attention.k, heads, steps);
  const auto values = match_cache(attention.v, heads, steps);
  if (!keys || !values || keys->heads != values->heads || keys->beams != values->beams || keys->read == values->read)
    return std::nullopt;
  if (heads <= 0 || *shape != TermList{steps.batch, (*shape)[1], steps.tokens, steps.terms.integer(keys->dim)} ||
      !steps.has_shape(attention.result, {steps.batch, (*shape)[1], steps.tokens, steps.terms.integer(values->dim)}))
    return std::nullopt;

  Layer layer{attention, *keys, *values, {0, heads, keys->heads, keys->dim, values->dim}};
  layer.fixed.geometry.scale = static_cast<float>(attention.scale.value_or(1 / std::sqrt(keys->dim)));
  layer.fixed.sinks = bool(attention.sinks);
  layer.fixed.soft_cap = static_cast<float>(attention.soft_cap);
  match_sources(layer, steps);
  if (const Value mask = attention.mask) {
    if (!masks.contains(mask.node)) masks[mask.node] = prove_causal_mask(mask, steps);
    if (const auto& rule = masks[mask.node]) {
      layer.fixed.causal = true;
      layer.fixed.window = rule->window;
      layer.fixed.padding = rule->padding;
    }
  }
  const Value reader = has_one_reader(attention.result) ? attention.result->readers()[0]->output() : Value{};
  if (transposed_from(reader, {0, 2, 1, 3})) layer.transposed = reader;
  match_output_gate(layer, steps);
  return layer;
}

/// A cache goes into pages only if all that read it are fused, and read it alike. Each of them appends the new rows,
/// so the later ones write again what the first has.
void drop_partly_fused(std::vector<Layer>& layers) {
  std::map<const Node*, std::vector<const Layer*>> by_cache;
  for (const Layer& layer : layers) by_cache[layer.keys.read].push_back(&layer);
  std::set<const Node*> dropped;
  for (const auto& [cache, sharers] : by_cache) {
    const Layer& first = *sharers.front();
    const auto is_alike = [&](const Layer* other) {
      return other->attention.k == first.attention.k && other->attention.v == first.attention.v &&
             other->fixed.window == first.fixed.window;
    };
    const auto has_no_other_reader = [&, count = sharers.size()](Value rows, const CacheMatch& match) {
      return has_readers(rows, count + (match.assign->inputs[0] == rows ? 1 : 0));
    };
    if (!std::ranges::all_of(sharers, is_alike) || !has_no_other_reader(first.attention.k, first.keys) ||
        !has_no_other_reader(first.attention.v, first.values))
      dropped.insert(cache);
  }
  std::erase_if(layers, [&](const Layer& layer) { return dropped.contains(layer.keys.read); });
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
std::vector<Layer> match_layers(const Graph& graph, const std::vector<AttentionMatch>& all,
                                const Node* attention_mask) {
  SymbolicGraph steps(graph, attention_mask);
  std::map<Node*, std::optional<CausalMask>> masks;
  std::vector<Layer> layers;
  for (const AttentionMatch& attention : all) {
    const auto layer = match_layer(attention, steps, masks);
    if (layer && (layers.empty() || layer->keys.beams == layers[0].keys.beams)) layers.push_back(*layer);
  }
  drop_partly_fused(layers);
  return layers;
}

/// Replaces layers, and makes what several of them share once.
class Rewriter {
 public:
  Rewriter(Graph& graph, Value padding, DataType storage) : graph_(graph), padding_(padding), storage_(storage) {}

  void rewrite(Layer layer) {
    const Value old = layer.attention.result;
    layer.fixed.cache_type = storage_;
    const Value mask = !layer.fixed.causal ? layer.attention.mask : layer.fixed.padding ? padding_ : Value{};
    const auto& rotation = layer.rotation;
    const Value fused = graph_.add(
        old->name, CachedAttention(layer.fixed),
        {side_by_side(layer.heads[0]), side_by_side(layer.heads[1]), side_by_side(layer.heads[2]), cache(layer.keys),
         cache(layer.values), mask, rotation ? table(rotation->cosines, *rotation) : Value{},
         rotation ? table(rotation->sines, *rotation) : Value{}, layer.heads[0].gamma, layer.heads[1].gamma,
         layer.attention.sinks});
    graph_.sinks.push_back(fused.node);
    if (layer.gated.first) Graph::replace(layer.gated.first, layer.gated.second);
    if (layer.transposed) Graph::replace(layer.transposed, fused);
    Graph::replace(old, graph_.add(old->name + "/by_head", Transpose(), {fused, graph_.integers({0, 2, 1, 3})}));
  }

 private:
  Value cache(const CacheMatch& match) {
    Value& value = made_[match.read];
    if (value) return value;
    const KvCache cache(match.read->as<ReadValue>()->variable, storage_, match.heads, match.dim);
    value = graph_.add(match.read->name, cache, {match.read->inputs[0], match.beams});
    Graph::replace(match.past, value);
    Graph::replace(match.read->output(), value);
    std::erase(graph_.sinks, match.assign);
    return value;
  }

  /// As [batch or 1, 1, tokens, rotary_dim].
  Value table(Value given, const RotationMatch& rotation) {
    if (!rotation.x.by_token && !rotation.half_tables) return given;
    Value& value = made_[given.node];
    if (value) return value;
    value = given;
    if (rotation.x.by_token)
      value = graph_.add(given->name + "/by_head", Reshape(true), {value, graph_.integers({0, 1, -1, 0})});
    if (rotation.half_tables)
      value = graph_.add(given->name + "/doubled", Tile(), {value, graph_.integers({1, 1, 1, 2})});
    return value;
  }

  Value side_by_side(const HeadsMatch& heads) {
    Value value = heads.source.value;
    if (heads.first) return value;
    const std::string& name = value->name;
    if (!heads.source.by_token)
      value = graph_.add(name + "/by_token", Transpose(), {value, graph_.integers({0, 2, 1, 3})});
    return graph_.add(name + "/joined", Reshape(true), {value, graph_.integers({0, 0, -1})});
  }

  Graph& graph_;
  Value padding_;
  DataType storage_;
  std::map<const Node*, Value> made_;
};

}  // namespace

void fuse_attention(Graph& graph, const PassSettings& settings) {
  std::vector<AttentionMatch> all;
  for (Node* node : graph.nodes()) {
    if (const auto attention = match_attention(*node)) all.push_back(*attention);
  }
  if (all.empty() || graph.variables.empty()) return;

  std::vector<Node*> candidates;
  const std::vector<const Node*> sources = value_sources(all.front().mask);
  for (const Port& port : graph.inputs) {
    if (rank_of(port.node->output()) == 2 && std::ranges::count(sources, port.node) > 0)
      candidates.push_back(port.node);
  }
  candidates.push_back(nullptr);
  for (Node* attention_mask : candidates) {
    const std::vector<Layer> layers = match_layers(graph, all, attention_mask);
    if (layers.empty()) continue;
    const Value padding =
        attention_mask != nullptr ? graph.add("key_padding", KeyPadding(), {attention_mask->output()}) : Value{};
    const DataType storage = settings.selection.precision == Precision::f32 ? DataType::f32 : DataType::f16;
    Rewriter rewriter(graph, padding, storage);
    // Last to first, so that a layer's rewrite also reaches the later ones that read its result.
    std::for_each(layers.rbegin(), layers.rend(), [&](const Layer& layer) { rewriter.rewrite(layer); });
    return;
  }
}

}  // namespace nibble::graph
