#include "src/ir/join_parts.hpp"

#include <algorithm>
#include <map>

#include "base/fail.hpp"
#include "graph/primitives/copies.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/override.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::ir {
namespace {

using graph::Graph;
using graph::Node;
using graph::Port;
using graph::Value;

class Joiner {
 public:
  Joiner(Graph& graph, const std::function<Graph(std::string_view)>& read_part)
      : graph_(graph), read_part_(read_part) {}

  void join() {
    const Node* embeddings = input("inputs_embeds");
    if (embeddings == nullptr) return;
    ids_ = parameter("input_ids", DataType::i64, {dynamic, dynamic});
    replace("inputs_embeds", with_given_rows(of_tokens("text_embeddings")), ids_);
    if (input("per_layer_inputs") != nullptr) replace("per_layer_inputs", of_tokens("text_embeddings_per_layer"));
    // With all tokens text, the mask can be proved causal.
    if (const Node* types = input("token_type_ids"))
      replace("token_type_ids", broadcast(types->name, graph_.scalar(types->types[0], 0), shape_of(ids_)));
    if (const Node* positions = input("position_ids");
        positions != nullptr && positions->shape && positions->shape->size() == 3) {
      spread_positions(*positions);
    }
    graph_.inputs.insert(graph_.inputs.end(), presets_.begin(), presets_.end());
    graph_.tidy();
    for (Node* node : graph_.nodes()) Graph::infer(*node);
  }

 private:
  std::vector<Port>::iterator find(std::string_view name) {
    return std::ranges::find_if(graph_.inputs, [&](const Port& port) { return std::ranges::count(port.names, name); });
  }
  const Node* input(std::string_view name) { return find(name) == graph_.inputs.end() ? nullptr : find(name)->node; }

  Value parameter(std::string_view name, DataType type, const Shape& shape) {
    return graph_.add(std::string(name), graph::Parameter(type, shape), {});
  }
  Value preset(std::string_view name, DataType type, Shape shape) {
    const Value value = parameter(name, type, shape);
    std::ranges::replace(shape, dynamic, 0);
    presets_.push_back({{value->name}, type, value.node, Tensor(type, shape)});
    return value;
  }
  Value as(DataType type, Value value) {
    return value.type() == type ? value : graph_.add(value->name + "/convert", graph::Eltwise::convert(type), {value});
  }
  Value shape_of(Value value) { return graph_.add(value->name + "/shape", graph::ShapeOf(DataType::i64), {value}); }
  Value broadcast(const std::string& name, Value value, Value shape) {
    return graph_.add(name + "/broadcast", graph::Broadcast(graph::Broadcast::Mode::numpy), {value, shape});
  }

  /// The input's readers get `value`. Among the inputs, the `successor` takes its place.
  void replace(std::string_view name, Value value, Value successor = {}) {
    const auto port = find(name);
    Graph::replace(port->node->output(), as(port->node->types[0], value));
    if (successor) *port = {{successor->name}, successor.type(), successor.node};
    if (!successor) graph_.inputs.erase(port);
  }

  /// Copies a part into the graph, with the tokens for its input, and returns its output.
  Value of_tokens(std::string_view name) {
    Graph part = read_part_(name);
    if (part.inputs.size() != 1 || is_floating(part.inputs[0].type) || !part.variables.empty() || !part.bodies.empty())
      fail("its {} model must take tokens alone, and have no state and no loop", name);
    part.tidy();
    graph_.folding_room += part.folding_room;
    std::map<const Node*, Node*> copies{{part.inputs[0].node, as(part.inputs[0].type, ids_).node}};
    for (const Node* node : part.nodes()) {
      if (copies.contains(node) || node->as<graph::Result>() != nullptr) continue;
      std::vector<Value> operands = node->inputs;
      for (Value& operand : operands) operand.node = operand ? copies.at(operand.node) : nullptr;
      copies[node] = graph_.add(node->name, node->primitive, operands).node;
    }
    const Value output = part.outputs[0].node->inputs[0];
    return copies.at(output.node)->output(output.port);
  }

  Value with_given_rows(Value rows) {
    const std::optional<Shape>& wanted = input("inputs_embeds")->shape;
    if (!rows->shape || rows->shape->size() != 3 || rows->shape->back() <= 0)
      fail("its text_embeddings model must give [batch, tokens, width], with a fixed width");
    const Shape shape{dynamic, dynamic, rows->shape->back()};
    if (wanted && (wanted->size() != 3 || (wanted->back() != dynamic && wanted->back() != shape.back())))
      fail("its text_embeddings model gives rows of {}, and inputs_embeds is {}", shape.back(), to_string(*wanted));
    return graph_.add("inputs_embeds", graph::Override(),
                      {as(DataType::f32, rows), preset(given::marks, DataType::boolean, {dynamic, dynamic, 1}),
                       preset(given::rows, DataType::f32, shape)});
  }

  /// A token of text has the same position on every axis.
  void spread_positions(const Node& old) {
    const std::int64_t axes = old.shape->front();
    if (axes != 3 && axes != 4) fail("its position_ids are {}, without 3 or 4 axes", to_string(*old.shape));
    const DataType type = old.types[0];
    const Value positions = parameter("position_ids", type, {dynamic, dynamic});
    const Value shape =
        graph_.add("position_ids/axes", graph::Concat(0), {graph_.integers({axes}), shape_of(positions)});
    replace("position_ids",
            graph_.add("position_ids/given", graph::Override(),
                       {broadcast("position_ids", positions, shape), graph_.scalar(DataType::boolean, 1),
                        preset(given::positions, type, {axes, dynamic, dynamic})}),
            positions);
  }

  Graph& graph_;
  const std::function<Graph(std::string_view)>& read_part_;
  Value ids_;
  std::vector<Port> presets_;
};

}  // namespace

void join_parts(Graph& language, const std::function<Graph(std::string_view)>& read_part) {
  Joiner(language, read_part).join();
}

}  // namespace nibble::ir
