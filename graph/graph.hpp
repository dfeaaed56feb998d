#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "graph/primitive.hpp"

namespace nibble::graph {

struct Node;

/// One output of a node, or nothing.
struct Value {
  Node* node = nullptr;
  std::size_t port = 0;

  explicit operator bool() const { return node != nullptr; }
  Node* operator->() const { return node; }
  DataType type() const;
  bool operator==(const Value&) const = default;
};

struct Node {
  std::string name;
  std::shared_ptr<const Primitive> primitive;
  std::vector<Value> inputs;
  std::vector<DataType> types = {};
  /// Of every output, as far as it is known before inference; none if not even the rank is.
  std::optional<Shape> shape = {};
  /// A constant's value, or what is known of a small integer tensor (as i64, with `unknown` elements).
  Tensor known = {};

  /// Once for each input that this node feeds.
  std::vector<Node*> users = {};
  /// False if only its shape matters. It is exact after `Graph::tidy`, and may be true too often before.
  bool computed = true;
  std::size_t index = 0;
  /// Which of the program's devices it is on.
  std::size_t part = 0;

  template <class P>
  const P* as() const {
    return dynamic_cast<const P*>(primitive.get());
  }
  Value output(std::size_t port = 0) { return {this, port}; }
  Value input(std::size_t i) const { return i < inputs.size() ? inputs[i] : Value{}; }
  /// The nodes that need its elements, once for each use.
  std::vector<Node*> readers() const;
  /// What is known of its inputs before inference.
  std::vector<Operand> operands() const;
};

inline DataType Value::type() const { return node->types[port]; }

/// An input or output as the model declares it. Inside the graph every floating-point tensor is f32.
struct Port {
  std::vector<std::string> names;
  DataType type;
  Node* node;
  /// Set for an input that a pass has added, which callers of the public API do not see: its value until it is given.
  Tensor preset = {};
};

/// A tensor that lasts from one inference to the next.
struct Variable {
  std::string name;
  DataType type;
  std::optional<Shape> shape;
  std::size_t part = 0;
};

/// How a language model's text may be cut into steps, so that each token is the one that a single inference over the
/// whole text would give.
struct StepRules {
  /// The preset i64 scalar input that takes the length of the whole text, if the model looks at that, as LongRoPE does.
  std::optional<std::size_t> text_length_input;
  /// Two texts compute the same for the tokens that they share if their lengths have the same regime.
  std::function<std::int64_t(std::int64_t length)> regime = [](std::int64_t /*length*/) { return 0; };
  /// Why each token needs one inference over the whole text; empty if a text may be cut anywhere.
  std::string cannot_cut;
  /// In spite of that reason, a text of at most this length may be cut anywhere.
  std::int64_t cuts_up_to = 0;
  /// Why rows of several sequences may not lie end to end in one step; empty if they may.
  std::string cannot_share = "it is not a language model with a KV cache";
};

/// Compressed weights that no kernel reads as they are, so that plain operations turn them into f32.
struct ExpandedWeights {
  std::string name;
  DataType type;
  Shape shape;
};

/// Rethrows the current Error, unless it is a cancellation, with the node's name in front.
[[noreturn]] void rethrow_for(const Node& node);

class Graph {
 public:
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Variable> variables;
  /// Nodes that must run though no output depends on them.
  std::vector<Node*> sinks;
  /// Nodes that run before all that they do not depend on. Something else must need them.
  std::vector<Node*> early;
  /// A scalar parameter that no caller sees: the first position to compute logits for. Null if there is none.
  Node* first_position = nullptr;
  StepRules step_rules;
  /// The largest first.
  std::vector<ExpandedWeights> expanded_weights;
  /// How many layers each device has. Empty if there is only one.
  std::vector<std::int64_t> layers_by_part;
  /// Of its loops.
  std::vector<Graph> bodies;
  /// The elements that constant folding may still visit, here and in the bodies.
  std::int64_t folding_room = 1 << 24;

  /// Adds a node and infers its types and shape.
  Value add(std::string name, std::shared_ptr<const Primitive> primitive, std::vector<Value> operands);

  template <class P>
  Value add(std::string name, P primitive, std::vector<Value> operands) requires std::is_base_of_v<Primitive, P> {
    return add(std::move(name), std::make_shared<const P>(std::move(primitive)), std::move(operands));
  }

  Value constant(Tensor value, std::string name = "constant");
  Value integers(const std::vector<std::int64_t>& values);
  Value scalar(DataType type, double value);

  /// Makes all users of `old` but `replacement` itself use `replacement`.
  static void replace(Value old, Value replacement);
  static void set_input(Node& node, std::size_t index, Value value);
  static void infer(Node& node);

  /// Drops the nodes that nothing needs, and puts the rest in an order in which they can run.
  void tidy();

  /// In that order after `tidy`; nodes added since follow.
  std::vector<Node*> nodes() const;
  std::size_t size() const { return nodes_.size(); }

 private:
  std::vector<std::unique_ptr<Node>> nodes_;
};

}  // namespace nibble::graph
