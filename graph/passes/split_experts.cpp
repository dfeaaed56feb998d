#include "graph/passes/split_experts.hpp"

#include <map>

#include "base/fail.hpp"
#include "graph/passes/match.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/experts.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {
namespace {

using enum selector::FullyConnected::Input;
using Link = RemoteExperts::Step::Link;

bool is_routed_product(Value value) {
  return node_of<FullyConnected>(value) != nullptr && value->inputs[experts_input] && !value->inputs[residual_input] &&
         value->as<FullyConnected>()->forms == selector::Forms{};
}

/// Whether it is the same for every token and slot.
bool is_row_constant(Value value) {
  return node_of<Constant>(value) != nullptr && rank_of(value) <= 3 &&
         (rank_of(value) == 0 || element_count(*value->shape) == width_of(value));
}

/// Turns the nodes between a mixture's tokens and its combine into the steps of a RemoteExperts.
class Splitter {
 public:
  Splitter(Graph& graph, const Node& combine, const ExpertShare& share)
      : graph_(graph), combine_(combine), share_(share) {}

  Value replacement(std::int64_t layer, const std::shared_ptr<ExpertService>& service) {
    const Value results = combine_.inputs[0];
    add_step(results);
    if (!inputs_[RemoteExperts::rows_input]) refuse(results);
    remote_.service = service, remote_.layer = layer;
    remote_.input_width = width_of(inputs_[RemoteExperts::rows_input]), remote_.width = width_of(results);
    if (remote_.own_experts == 0) remote_.steps.clear(), inputs_.resize(2);
    return graph_.add(combine_.name + "/remote", std::move(remote_), inputs_);
  }

 private:
  [[noreturn]] void refuse(Value value) const {
    fail("the experts of '{}' cannot be split, since '{}' is not fused into products by expert", combine_.name,
         value->name);
  }

  /// The rows or the experts, which all products must have in common.
  Link common(std::size_t input, Value value) {
    if (inputs_[input] && inputs_[input] != value) refuse(value);
    inputs_[input] = value;
    return {Link::From::input, input};
  }

  Link hold(Value value) {
    inputs_.push_back(value);
    return {Link::From::input, inputs_.size() - 1};
  }

  Link hold_share(Value value) {
    remote_.shares.push_back(inputs_.size());
    return hold(value);
  }

  std::vector<Link> product_inputs(const Node& product) {
    const Value x = product.inputs[x_input];
    const Value weights = product.inputs[weights_input];
    const Value gamma = product.inputs[gamma_input];
    const Value bias = product.inputs[bias_input];
    for (const Value value : {gamma, bias}) {
      if (value && node_of<Constant>(value) == nullptr) refuse(value);
    }
    std::vector<Link> links(inputs);
    links[x_input] = rank_of(x) == 2 ? common(RemoteExperts::rows_input, x) : add_step(x);
    links[experts_input] = common(RemoteExperts::experts_input, product.inputs[experts_input]);
    const Weights& stack = *weights->as<Weights>();
    const auto [first, end] = share_(stack.format.experts);
    remote_.experts = stack.format.experts, remote_.own_experts = end - first;
    if (first == end) return links;

    links[weights_input] = hold_share(graph_.add(weights->name, stack.of_experts(first, end - first), {}));
    if (gamma) links[gamma_input] = hold(gamma);
    if (!bias) return links;
    const std::int64_t n = stack.format.n;
    const std::vector<double> all = bias->as<Constant>()->value.to_floats();
    const std::span own(all.begin() + first * n, all.begin() + end * n);
    links[bias_input] =
        hold_share(graph_.constant(Tensor::from_floats(bias.type(), {std::ssize(own)}, own), bias->name));
    return links;
  }

  Link add_step(Value value) {
    if (steps_.contains(value.node)) return steps_.at(value.node);
    RemoteExperts::Step step{value->primitive};
    if (is_routed_product(value)) {
      step.inputs = product_inputs(*value.node);
    } else if (node_of<Eltwise>(value) != nullptr && rank_of(value) == 3 && value.type() == DataType::f32) {
      for (const Value input : value->inputs)
        step.inputs.push_back(is_row_constant(input) ? hold(input) : add_step(input));
    } else {
      refuse(value);
    }
    remote_.steps.push_back(std::move(step));
    return steps_[value.node] = {Link::From::step, remote_.steps.size() - 1};
  }

  Graph& graph_;
  const Node& combine_;
  const ExpertShare& share_;
  RemoteExperts remote_;
  std::vector<Value> inputs_ = std::vector<Value>(2);
  std::map<const Node*, Link> steps_;
};

}  // namespace

void split_experts(Graph& graph, const ExpertShare& share, const std::shared_ptr<ExpertService>& service) {
  std::int64_t layers = 0;
  for (Node* node : graph.nodes()) {
    if (node->as<ExpertCombine>() != nullptr && node->computed)
      Graph::set_input(*node, 0, Splitter(graph, *node, share).replacement(layers++, service));
  }
  if (layers == 0) fail("the model has no mixture of experts to split");
}

}  // namespace nibble::graph
