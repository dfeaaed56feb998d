#include <algorithm>

#include "graph/passes/match.hpp"
#include "graph/primitives/eltwise.hpp"

namespace nibble::graph {
namespace {

constexpr std::size_t most_steps = 24;

/// Gives `user` the steps of `producer` in place of its result. False if they have too many inputs together.
bool absorb(Node& user, Node& producer) {
  std::vector<Value> inputs;
  for (const Node* node : {&producer, &user}) {
    for (const Value input : node->inputs) {
      if (input.node != &producer && std::ranges::count(inputs, input) == 0) inputs.push_back(input);
    }
  }
  std::vector<selector::Step> steps;
  for (const Node* node : {&producer, &user}) {
    const std::size_t first_step = inputs.size() + steps.size();
    for (selector::Step step : node->as<Eltwise>()->steps) {
      for (std::size_t& operand : step.operands) {
        if (operand >= node->inputs.size()) {
          operand += first_step - node->inputs.size();
        } else if (node->inputs[operand].node == &producer) {
          operand = first_step - 1;
        } else {
          operand = static_cast<std::size_t>(std::ranges::find(inputs, node->inputs[operand]) - inputs.begin());
        }
      }
      steps.push_back(step);
    }
  }
  if (inputs.size() > selector::Eltwise::max_inputs || steps.size() > most_steps) return false;

  // Users that no longer read are left for `tidy` to drop: finding each among thousands would take quadratic time.
  producer.computed = false;
  for (const Value input : producer.inputs) input->users.push_back(&user);
  user.inputs = inputs;
  user.primitive = std::make_shared<Eltwise>(steps);
  return true;
}

}  // namespace

void fuse_eltwise(Graph& graph, const PassSettings& /*settings*/) {
  for (Node* node : graph.nodes()) {
    for (std::size_t i = 0; node->as<Eltwise>() != nullptr && node->computed && i < node->inputs.size();) {
      Node* producer = node_of<Eltwise>(node->inputs[i]);
      const bool is_private =
          producer != nullptr && all_readers(node->inputs[i], [&](const Node* reader) { return reader == node; });
      // A producer that is broadcast would be computed again for every copy, which pays only for a conversion.
      const bool pays =
          is_private && (may_match(node->inputs[i], node->output()) || producer->as<Eltwise>()->is("Convert"));
      i = pays && absorb(*node, *producer) ? 0 : i + 1;
    }
  }
}

}  // namespace nibble::graph
