#include <algorithm>
#include <cmath>

#include "graph/analysis/text_flow.hpp"
#include "graph/passes/delta_rule_body.hpp"
#include "graph/passes/recurrent.hpp"
#include "graph/passes/recurrent_inputs.hpp"
#include "graph/primitives/copies.hpp"
#include "graph/primitives/loop.hpp"
#include "graph/primitives/recurrent.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/rms_norm.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/views.hpp"
#include "nibble/error.hpp"

namespace nibble::graph {
namespace {

using enum selector::DeltaRule::Input;

/// The loop's inputs behind those that it takes in turn, which lie as q to b do.
constexpr std::size_t first_state_input = Loop::first_data_input + 5, loop_inputs = first_state_input + 2;

struct Layer {
  Node* loop;
  StateMatch state;
  selector::DeltaRule fixed;
  /// What the loop leaves, and the values that it takes, whose shape its results have.
  Value last_state = {}, results = {}, values = {};
  std::array<Value, columns_input> operands = {};
  std::vector<std::int64_t> columns = std::vector<std::int64_t>(columns_input * static_cast<std::size_t>(fixed.heads));
  Tensor rates = {}, biases = {};
  Value gamma = {};
  /// [batch, tokens, heads * value_dim].
  Value output = {};
};

/// The x and the epsilon of x / sqrt(sum(x^2 over the last axis) + epsilon).
std::pair<Value, double> match_unit_length(Value value) {
  for (const auto& [x, factor] : either_order(value, "Multiply")) {
    const Node* inverse = eltwise_of(factor, "Divide");
    const Node* root =
        inverse != nullptr && scalar_of(inverse->inputs[0]) == 1 ? eltwise_of(inverse->inputs[1], "Sqrt") : nullptr;
    for (const auto& [sum, epsilon] : either_order(root != nullptr ? root->inputs[0] : Value{}, "Add")) {
      if (node_of<Reduce>(sum) == nullptr || !scalar_of(epsilon)) continue;
      const std::optional<double> axis = scalar_of(sum->inputs[1]);
      if (sum->as<Reduce>()->reduction == Reduction::sum && sum->as<Reduce>()->keep_dims && (axis == -1 || axis == 3) &&
          either_order(sum->inputs[0], "Multiply")[0] == std::pair(x, x)) {
        return {x, *scalar_of(epsilon)};
      }
    }
  }
  return {};
}

/// A constant factor, or 1, and what it multiplies.
std::pair<double, Value> match_scaling(Value value) {
  if (const Node* divide = eltwise_of(value, "Divide"); divide != nullptr && scalar_of(divide->inputs[1]))
    return {1 / *scalar_of(divide->inputs[1]), divide->inputs[0]};
  for (const auto& [x, factor] : either_order(value, "Multiply")) {
    if (scalar_of(factor)) return {*scalar_of(factor), x};
  }
  return {1, value};
}

/// The end of a chain of views that nothing else reads.
Value last_view(Value value) {
  while (node_of<ViewPrimitive>(only_reader(value)) != nullptr) value = only_reader(value);
  return value;
}

class Matcher {
 public:
  explicit Matcher(const Graph& graph)
      : graph_(graph), steps_(graph, find_input(graph, "attention_mask")), states_(graph, steps_) {}

  std::optional<Layer> match(Node& loop) try {
    const std::optional<StateMatch> state = states_.match(loop.inputs[first_state_input]);
    if (!state || state->sizes.size() != 3 || !is_delta_rule_body(graph_.bodies[loop.as<Loop>()->body]))
      return std::nullopt;
    Layer layer{&loop, *state, {state->sizes[0], state->sizes[1], state->sizes[2]}};
    const bool matches = std::max(layer.fixed.key_dim, layer.fixed.value_dim) <= selector::DeltaRule::largest_dim &&
                         steps_.list(loop.inputs[Loop::turns_input]) == TermList{steps_.tokens} &&
                         scalar_of(loop.inputs[Loop::start_input]) == 1 && match_vectors(layer) && match_gates(layer) &&
                         match_output(layer, match_results(layer));
    return matches ? std::optional(layer) : std::nullopt;
  } catch (const Error&) {
    // A size is not one that the analysis follows.
    return std::nullopt;
  }

 private:
  /// The tensor [batch, heads, tokens, sizes...] that the loop takes token by token.
  Value taken(const Layer& layer, std::size_t operand, const Shape& sizes) {
    const Value parts = layer.loop->inputs[Loop::first_data_input + operand];
    Shape part = sizes;
    part.insert(part.begin(), 1);
    const bool fits = node_of<ViewPrimitive>(parts) != nullptr &&
                      steps_.has_shape(parts, step_shape(steps_, {layer.fixed.heads}, part)) &&
                      steps_.has_shape(parts->inputs[0], step_shape(steps_, {layer.fixed.heads}, sizes));
    return fits ? parts->inputs[0] : Value{};
  }

  /// Takes an operand in which each head has `dim` neighbouring columns.
  bool set_operand(Layer& layer, std::size_t operand, Value value, std::int64_t dim) {
    const std::optional<RowCopy> copy = match_row_copy(value, layer.fixed.heads * dim, steps_);
    if (!copy) return false;
    layer.operands[operand] = copy->source;
    auto first = layer.columns.begin() + static_cast<std::int64_t>(operand) * layer.fixed.heads;
    for (auto head = copy->columns.begin(); head != copy->columns.end(); head += dim) {
      if (std::adjacent_find(head, head + dim, [](std::int64_t a, std::int64_t b) { return b != a + 1; }) != head + dim)
        return false;
      *first++ = *head;
    }
    return true;
  }

  bool match_vectors(Layer& layer) {
    selector::DeltaRule& fixed = layer.fixed;
    const auto [scale, queries] = match_scaling(taken(layer, q_input, {fixed.key_dim}));
    const auto [q, q_epsilon] = match_unit_length(transposed_from(queries, {0, 2, 1, 3}));
    const auto [k, k_epsilon] =
        match_unit_length(transposed_from(taken(layer, k_input, {fixed.key_dim}), {0, 2, 1, 3}));
    fixed.query_scale = static_cast<float>(scale);
    fixed.length_epsilon = static_cast<float>(k_epsilon);
    layer.values = taken(layer, v_input, {fixed.value_dim});
    return q_epsilon == k_epsilon && set_operand(layer, q_input, q, fixed.key_dim) &&
           set_operand(layer, k_input, k, fixed.key_dim) && set_operand(layer, v_input, layer.values, fixed.value_dim);
  }

  bool match_gates(Layer& layer) {
    const std::int64_t heads = layer.fixed.heads;
    const Node* strength = eltwise_of(transposed_from(taken(layer, b_input, {}), {0, 2, 1}), "Sigmoid");
    if (strength == nullptr || !set_operand(layer, b_input, strength->inputs[0], 1)) return false;
    for (const auto& [rates, steps] : either_order(transposed_from(taken(layer, a_input, {}), {0, 2, 1}), "Multiply")) {
      const Node* softplus = eltwise_of(steps, "SoftPlus");
      for (const auto& [a, biases] : either_order(softplus != nullptr ? softplus->inputs[0] : Value{}, "Add")) {
        layer.rates = row_constant(rates, heads, 3);
        layer.biases = row_constant(biases, heads, 3);
        if (layer.rates && layer.biases && set_operand(layer, a_input, a, 1)) return true;
      }
    }
    return false;
  }

  /// The results [batch, heads, tokens, dim], if the last state is assigned and nothing else. The exporter joins the
  /// two in one list, and cuts that up again.
  Value match_results(Layer& layer) {
    for (Node* user : layer.loop->users) {
      const auto* result = user->as<LoopResult>();
      Value& own = result != nullptr && result->index == 0 ? layer.last_state : layer.results;
      if (result == nullptr || own) return {};
      own = user->output();
    }
    const TermList shape = step_shape(steps_, {layer.fixed.heads}, {layer.fixed.value_dim});
    if (!layer.last_state || !steps_.has_shape(layer.results, shape)) return {};
    const Value tail = layer.state.next;
    if (tail == layer.last_state) return layer.results;

    const Value list = is_tail(tail, 0) ? tail->inputs[0] : Value{};
    const TermList count{steps_.terms.product(shape)};
    if (node_of<Concat>(list) == nullptr || rank_of(list) != 1 || !has_readers(list, 2) ||
        list->inputs != std::vector{last_view(layer.results), last_view(layer.last_state)} ||
        !has_one_reader(list->inputs[0]) || !has_one_reader(list->inputs[1]) || steps_.list(tail->inputs[1]) != count) {
      return {};
    }
    const Value head = list->readers()[list->readers()[0] == tail.node ? 1 : 0]->output();
    const bool is_head = node_of<Slice>(head) != nullptr && scalar_of(head->inputs[1]) == 0 &&
                         steps_.list(head->inputs[2]) == count && scalar_of(head->inputs[3]) == 1;
    return is_head && steps_.has_shape(last_view(head), shape) ? last_view(head) : Value{};
  }

  bool match_output(Layer& layer, Value results) {
    const std::int64_t width = layer.fixed.heads * layer.fixed.value_dim;
    if (!results || transposed_from(only_reader(results), {0, 2, 1, 3}) != results) return false;
    const Value norm = only_reader(last_view(only_reader(results)));
    if (node_of<RmsNorm>(norm) == nullptr || width_of(norm) != layer.fixed.value_dim) return false;
    layer.gamma = norm->inputs[1];
    layer.fixed.norm_epsilon = norm->as<RmsNorm>()->epsilon;
    const Value gated = only_reader(norm);
    for (const auto& [own, gate] : either_order(gated, "Multiply")) {
      if (own != norm || eltwise_of(gate, "Silu") == nullptr || !steps_.has_shape(gate, steps_.shape(norm))) continue;
      const Value z = skip_views(gate->inputs[0]);
      layer.output = last_view(gated);
      return steps_.shape(z).size() > 2 && steps_.shape(z)[1] == steps_.tokens &&
             set_operand(layer, z_input, z, layer.fixed.value_dim) &&
             steps_.has_shape(layer.output, step_shape(steps_, {}, {width}));
    }
    return false;
  }

  const Graph& graph_;
  SymbolicGraph steps_;
  StateMatcher states_;
};

void rewrite(Graph& graph, const Layer& layer) {
  std::vector<Value> operands(layer.operands.begin(), layer.operands.end());
  operands.resize(inputs);
  std::vector<double> decays = layer.rates.to_floats();
  std::ranges::copy(layer.biases.to_floats(), back_inserter(decays));
  operands[columns_input] =
      graph.constant(Tensor::from_integers(DataType::i32, {std::ssize(layer.columns)}, layer.columns));
  operands[decays_input] = graph.constant(Tensor::from_floats(DataType::f32, {std::ssize(decays)}, decays));
  operands[gamma_input] = layer.gamma;
  operands[state_input] = add_state_slots(graph, layer.state);
  const Value fused = graph.add(layer.loop->name, DeltaRule(layer.fixed), operands);
  std::ranges::replace(graph.sinks, layer.loop, fused.node);
  Graph::replace(layer.output, fused);
  // Only their shapes can still be asked for.
  Graph::replace(layer.results, layer.values);
  Graph::replace(layer.last_state, operands[state_input]);
}

}  // namespace

void fuse_delta_rules(Graph& graph, const PassSettings& /*settings*/) {
  std::vector<Node*> loops = graph.nodes();
  std::erase_if(loops,
                [](const Node* node) { return node->as<Loop>() == nullptr || node->inputs.size() != loop_inputs; });
  if (graph.variables.empty() || loops.empty()) return;
  Matcher matcher(graph);
  std::vector<Layer> layers;
  for (Node* loop : loops) {
    if (std::optional<Layer> layer = matcher.match(*loop)) layers.push_back(std::move(*layer));
  }
  // Last to first, so that a layer's rewrite also reaches the later ones that read its result.
  std::for_each(layers.rbegin(), layers.rend(), [&](const Layer& layer) { rewrite(graph, layer); });
}

}  // namespace nibble::graph
