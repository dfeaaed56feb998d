#include "graph/exec/layer_stack.hpp"

#include <algorithm>
#include <set>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/views.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {
namespace {

using selector::Decoder;
using Fc = FullyConnected;

struct Layer {
  const Node *qkv, *attention, *o, *gate_up, *down;

  std::array<const Node*, 4> products() const { return {qkv, o, gate_up, down}; }
};

const selector::WeightsFormat& format_of(const Node& product) {
  return product.inputs[Fc::weights_input]->as<Weights>()->format;
}

/// A product of one matrix with either a norm or a residual.
bool is_product(const Node& node, bool normalised, bool gated) {
  const auto* fc = node.as<Fc>();
  return fc != nullptr && format_of(node).experts == 0 && fc->norm_epsilon.has_value() == normalised &&
         bool(node.inputs[Fc::residual_input]) != normalised && fc->gated == gated &&
         (fc->activation != nullptr) == gated;
}

std::optional<Layer> layer_ending_at(const Node& down) {
  const auto source = [](const Node* node) { return node->inputs[0].node; };
  if (!is_product(down, false, false)) return std::nullopt;
  const Node* gate_up = source(&down);
  if (!is_product(*gate_up, true, true)) return std::nullopt;
  const Node* o = source(gate_up);
  if (!is_product(*o, false, false)) return std::nullopt;
  const Node* joined = source(o);
  if (joined->as<ViewPrimitive>() == nullptr) return std::nullopt;
  const Node* attention = source(joined);
  const auto* cached = attention->as<CachedAttention>();
  if (cached == nullptr || !is_product(*source(attention), true, false)) return std::nullopt;
  const Node* qkv = source(attention);

  const bool wired =
      attention->inputs[CachedAttention::k_input].node == qkv &&
      attention->inputs[CachedAttention::v_input].node == qkv && !attention->inputs[CachedAttention::mask_input] &&
      o->inputs[Fc::residual_input] == qkv->inputs[Fc::x_input] && down.inputs[Fc::residual_input].node == o;
  const bool fits = format_of(*o).k == cached->fixed.heads * cached->fixed.value_dim &&
                    format_of(*o).n == format_of(*qkv).k && format_of(down).n == format_of(*qkv).k;
  // Of a node's inputs, only those checked above may come from inside the layer.
  const bool closed = qkv->readers().size() == 3 && attention->readers().size() == 1 && joined->readers().size() == 1 &&
                      o->readers().size() == 2 && gate_up->readers().size() == 1;
  return wired && fits && closed ? std::optional(Layer{qkv, attention, o, gate_up, &down}) : std::nullopt;
}

bool follows(const Layer& layer, const Layer& last) {
  const auto alike = [](const Node* a, const Node* b) {
    return format_of(*a) == format_of(*b) && a->as<Fc>()->norm_epsilon == b->as<Fc>()->norm_epsilon &&
           a->as<Fc>()->activation == b->as<Fc>()->activation;
  };
  const auto shared = [&](std::size_t input) {
    return layer.attention->inputs[input] == last.attention->inputs[input];
  };
  return layer.qkv->inputs[Fc::x_input].node == last.down && last.down->readers().size() == 2 &&
         std::ranges::equal(layer.products(), last.products(), alike) &&
         layer.attention->as<CachedAttention>()->fixed == last.attention->as<CachedAttention>()->fixed &&
         shared(CachedAttention::cosines_input) && shared(CachedAttention::sines_input);
}

template <class Params>
bool is_kernel_of(const std::string& name) {
  return std::ranges::any_of(kernels(Params{}), [&](const auto* kernel) { return kernel->name == name; });
}

void check_forced(const std::vector<Node*>& nodes, const std::set<const Node*>& stacked, const std::string& kernel) {
  if (kernel == Decoder::separate || !is_kernel_of<Decoder>(kernel)) return;
  const auto left_out = std::ranges::find_if(
      nodes, [&](const Node* node) { return node->as<CachedAttention>() != nullptr && !stacked.contains(node); });
  if (left_out != nodes.end()) {
    fail(
        "the forced kernel {} cannot serve the layer of '{}': it takes layers of five nodes (qkv, attention, o, "
        "gate and up, down), with no further norm, factor or experts",
        kernel, (*left_out)->name);
  }
  if (stacked.empty()) fail("the forced kernel {} cannot serve this model: it has no fused decoder layer", kernel);
}

}  // namespace

selector::Decoder LayerStack::describe(std::int64_t rows, Precision precision) const {
  const auto product = [&](std::size_t i) {
    return nodes[i]->as<Fc>()->describe(nodes[i]->operands(), rows, precision);
  };
  return {static_cast<std::int64_t>(nodes.size() / Decoder::layer_nodes),
          {product(0), product(2), product(3), product(4)},
          nodes[1]->as<CachedAttention>()->fixed};
}

void LayerStack::offer(selector::Selection& selection, const Node& node, Decoder decoder,
                       const selector::Context& context) const {
  for (const std::string& name : context.forced) {
    if (is_kernel_of<selector::FullyConnected>(name) || is_kernel_of<selector::Attention>(name))
      decoder.hindrance = name + " is forced";
  }
  std::vector<selector::Candidate> whole = selector::select(decoder, context).candidates;
  std::vector<selector::Candidate>& own = selection.candidates;
  if (whole.front().kernel == Decoder::separate) {
    const auto refused = std::ranges::find_if(own, [](const auto& candidate) { return !candidate.verdict; });
    own.insert(whole.back().verdict ? refused : own.end(), whole.back())->plan = nullptr;
    return;
  }
  for (selector::Candidate& candidate : own) {
    if (candidate.verdict)
      candidate.rejected = fmt::format("{} serves {} layers at once", whole[0].kernel, decoder.layers);
  }
  if (&node != nodes.back()) whole.front().plan = whole.back().plan;
  own.insert(own.begin(), whole.front());
  selection.stacked = true;
}

std::vector<LayerStack> find_layer_stacks(const std::vector<Node*>& nodes, const std::vector<std::string>& forced) {
  std::set<const Node*> stacked;
  std::vector<std::vector<Layer>> runs;
  for (const Node* node : nodes) {
    const std::optional<Layer> layer = layer_ending_at(*node);
    if (!layer) continue;
    if (runs.empty() || !follows(*layer, runs.back().back())) runs.emplace_back();
    runs.back().push_back(*layer);
    stacked.insert(layer->attention);
  }
  for (const std::string& kernel : forced) check_forced(nodes, stacked, kernel);
  std::vector<LayerStack> stacks;
  for (const std::vector<Layer>& run : runs) {
    const std::int64_t each = ceil_div(std::ssize(run), ceil_div(std::ssize(run), Decoder::most_layers));
    for (const Layer& layer : run) {
      if ((&layer - run.data()) % each == 0) stacks.emplace_back();
      stacks.back().nodes.insert(stacks.back().nodes.end(),
                                 {layer.qkv, layer.attention, layer.o, layer.gate_up, layer.down});
    }
  }
  return stacks;
}

}  // namespace nibble::graph
