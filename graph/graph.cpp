#include "graph/graph.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::graph {
namespace {

constexpr std::int64_t most_tracked_elements = 64;
constexpr std::size_t max_rank = 32;

Tensor partial_tensor(const Operand& operand) {
  return Tensor::from_integers(DataType::i64, operand.shape, *operand.partial_integers());
}

/// What a conversion makes of the elements that are known.
Tensor converted_part(const Tensor& partial, DataType type) {
  Tensor result = partial.clone();
  Tensor element(type, {});
  for (std::size_t i = 0; i < result.get_size(); ++i) {
    if (partial.get_integer(i) == unknown) continue;
    element.set_integer(0, partial.get_integer(i));
    result.set_integer(i, element.get_integer(0));
  }
  return result;
}

/// Follows small integer tensors through the graph, so that a shape built from some static sizes keeps them.
Tensor track_elements(const Node& node, std::vector<Operand> in) {
  if (const auto* constant = node.as<Constant>()) return constant->value;
  const std::int64_t count = node.shape ? element_count(*node.shape) : dynamic;
  if (count == dynamic || count > most_tracked_elements || node.types.size() != 1 || is_floating(node.types[0]))
    return {};
  if (node.as<ShapeOf>() != nullptr) {
    std::ranges::replace(in[0].shape, dynamic, unknown);
    return Tensor::from_integers(DataType::i64, *node.shape, in[0].shape);
  }
  if (!node.primitive->runs_on_host()) return {};

  bool complete = true;
  for (std::size_t i = 0; i < in.size(); ++i) {
    if (!in[i]) continue;
    if (is_static(in[i].shape) && node.primitive->use_of(i) == Primitive::Use::shape) {
      in[i].value = {};
      continue;
    }
    if (!is_static(in[i].shape) || element_count(in[i].shape) > most_tracked_elements) return {};
    if (in[i].integers()) continue;
    complete = false;
    if (!node.primitive->only_moves(i) || is_floating(in[i].type) || bit_width(node.types[0]) < 32) return {};
    if (node.types[0] == DataType::u64) return {};  // As i64, its upper half would read as negative.
  }
  for (std::size_t i = 0; i < in.size(); ++i) {
    if (!in[i] || !(in[i].value || !complete)) continue;
    if (complete && in[i].value.get_element_type() != in[i].type) {
      in[i].value = Tensor::from_integers(in[i].type, in[i].shape, in[i].value.to_integers());
    } else if (!complete && node.primitive->only_moves(i)) {
      in[i].value = partial_tensor(in[i]);
    }
  }
  if (!complete && node.as<Eltwise>() != nullptr) return converted_part(in[0].value, node.types[0]);
  Tensor result(complete ? node.types[0] : DataType::i64, *node.shape);
  if (count > 0) node.primitive->evaluate(in, result);
  return result;
}

}  // namespace

std::vector<Node*> Node::readers() const {
  std::vector<Node*> result;
  for (Node* user : users) {
    bool reads = false;
    for (std::size_t i = 0; i < user->inputs.size(); ++i) {
      reads = reads || (user->inputs[i].node == this && user->primitive->use_of(i) != Primitive::Use::shape);
    }
    if (reads && user->computed) result.push_back(user);
  }
  return result;
}

std::vector<Operand> Node::operands() const {
  std::vector<Operand> result(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (const Value in = inputs[i])
      result[i] = {in->primitive.get(), in.type(), in->shape.value_or(Shape{}), in->known};
  }
  return result;
}

void rethrow_for(const Node& node) {
  const auto message = [&](const Error& error) {
    return fmt::format("{} '{}': {}", node.primitive->name(), node.name, error.what());
  };
  try {
    throw;
  } catch (const Cancelled&) {
    throw;
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(message(error));
  } catch (const Error& error) {
    throw Error(message(error));
  }
}

void Graph::infer(Node& node) try {
  const std::vector<Operand> in = node.operands();
  node.types = node.primitive->output_types(in);
  if (std::ranges::all_of(node.inputs, [](Value input) { return !input || input->shape; })) {
    node.shape = node.primitive->output_shape(in);
  } else {
    node.shape = node.as<ShapeOf>() != nullptr ? std::optional(Shape{dynamic}) : std::nullopt;
  }
  if (node.shape && node.shape->size() > max_rank)
    fail("its rank is {}; the limit is {}", node.shape->size(), max_rank);
  node.known = track_elements(node, in);
} catch (const Error&) {
  rethrow_for(node);
}

Value Graph::add(std::string name, std::shared_ptr<const Primitive> primitive, std::vector<Value> operands) {
  auto node = std::make_unique<Node>(Node{std::move(name), std::move(primitive), std::move(operands)});
  infer(*node);
  node->index = nodes_.size();
  for (const Value input : node->inputs) {
    if (input) input->users.push_back(node.get());
  }
  return nodes_.emplace_back(std::move(node))->output();
}

Value Graph::constant(Tensor value, std::string name) { return add(std::move(name), Constant(std::move(value)), {}); }

Value Graph::integers(const std::vector<std::int64_t>& values) {
  return constant(Tensor::from_integers(DataType::i64, {std::ssize(values)}, values));
}

Value Graph::scalar(DataType type, double value) { return constant(Tensor::from_floats(type, {}, {&value, 1})); }

void Graph::replace(Value old, Value replacement) {
  std::vector<Node*> kept;
  for (Node* user : std::exchange(old->users, {})) {
    const auto input = user == replacement.node ? user->inputs.end() : std::ranges::find(user->inputs, old);
    if (input != user->inputs.end()) *input = replacement;
    (input != user->inputs.end() ? replacement->users : kept).push_back(user);
  }
  old->users.insert(old->users.end(), kept.begin(), kept.end());
}

void Graph::set_input(Node& node, std::size_t index, Value value) {
  if (const Value old = node.inputs[index])
    old->users.erase(std::next(std::find(old->users.rbegin(), old->users.rend(), &node)).base());
  node.inputs[index] = value;
  if (value) value->users.push_back(&node);
}

void Graph::tidy() {
  std::vector<Node*> roots;
  for (const Port& port : outputs) roots.push_back(port.node);
  roots.insert(roots.end(), sinks.begin(), sinks.end());
  for (const auto& node : nodes_) node->computed = false;
  for (Node* root : roots) root->computed = true;
  for (const Port& port : inputs) roots.push_back(port.node);
  roots.insert(roots.begin(), early.begin(), early.end());

  // Depth first, with a stack of its own: models are deeper than the call stack.
  std::vector<std::unique_ptr<Node>> ordered;
  std::vector<bool> seen(nodes_.size());
  std::vector<std::pair<Node*, std::size_t>> stack;
  const auto visit = [&](Node* node) {
    if (node != nullptr && !seen[node->index]) stack.emplace_back(node, 0);
    if (node != nullptr) seen[node->index] = true;
  };
  for (Node* root : roots) {
    for (visit(root); !stack.empty();) {
      auto& [node, next] = stack.back();
      if (next < node->inputs.size()) {
        visit(node->inputs[next++].node);
      } else {
        ordered.push_back(std::move(nodes_[node->index]));
        stack.pop_back();
      }
    }
  }
  nodes_ = std::move(ordered);

  for (std::size_t i = 0; i < nodes_.size(); ++i) {
    Node& node = *nodes_[i];
    node.index = i;
    node.users.clear();
    for (const Value input : node.inputs) {
      if (input) input->users.push_back(&node);
    }
  }
  for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
    for (std::size_t i = 0; i < (*node)->inputs.size(); ++i) {
      const Primitive::Use use = (*node)->primitive->use_of(i);
      const bool needed = use == Primitive::Use::host_value || (use == Primitive::Use::data && (*node)->computed);
      if (needed && (*node)->inputs[i]) (*node)->inputs[i]->computed = true;
    }
  }
}

std::vector<Node*> Graph::nodes() const {
  std::vector<Node*> result;
  result.reserve(nodes_.size());
  for (const auto& node : nodes_) result.push_back(node.get());
  return result;
}

}  // namespace nibble::graph
