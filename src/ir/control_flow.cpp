#include "src/ir/control_flow.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "graph/primitives/gather.hpp"
#include "graph/primitives/host_table.hpp"
#include "graph/primitives/restride.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/shifts.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"
#include "src/ir/import.hpp"
#include "src/ir/loop_builder.hpp"

namespace nibble::ir {
namespace {

using namespace graph;

/// Which of the layer's inputs or outputs an entry of a port map names.
std::size_t port_position(const LinkedLayer& linked, pugi::xml_node entry) {
  const std::string_view id = entry.attribute("external_port_id").value();
  std::size_t position = 0;
  for (const pugi::xml_node port : linked.xml.child(entry.name()).children("port")) {
    if (id == port.attribute("id").value()) return position;
    ++position;
  }
  // Some writers count the outputs from 0.
  const auto number = parse_integer(id);
  if (!number || *number < 0 || std::cmp_greater_equal(*number, position))
    fail("its port map names port {:.20}, which it lacks", id);
  return static_cast<std::size_t>(*number);
}

std::string inner_id(pugi::xml_node entry) { return entry.attribute("internal_layer_id").value(); }

Imported inner_result(const Boundary& boundary, const std::string& id) {
  const auto found = boundary.find(id);
  if (found == boundary.end()) fail("it names layer {:.20} as a result of its body, which has no such result", id);
  return found->second;
}

/// The result that a port map's entry names, whose floating-point type becomes the layer's.
Value mapped_result(Layer& layer, const Boundary& boundary, pugi::xml_node entry) {
  const Imported result = inner_result(boundary, inner_id(entry));
  if (is_floating(result.values[0].type())) layer.declared_type = result.declared_type;
  return result.values[0];
}

std::vector<Value> complete(std::vector<Value> outputs) {
  if (std::ranges::count(outputs, Value{}) > 0) fail("its port map does not give all its outputs");
  return outputs;
}

std::vector<Value> import_branch(Layer& layer, const LinkedLayer& linked, std::size_t branch) {
  const pugi::xml_node map = linked.xml.child(branch == 0 ? "then_port_map" : "else_port_map");
  Boundary boundary;
  for (const pugi::xml_node entry : map.children("input")) {
    const std::size_t input = port_position(linked, entry);
    boundary[inner_id(entry)] = {{layer.inputs[input]}, layer.declared_types[input]};
  }
  import_layers(layer.model, linked.bodies[branch], &boundary);
  std::vector<Value> results(layer.outputs);
  for (const pugi::xml_node entry : map.children("output"))
    results[port_position(linked, entry)] = mapped_result(layer, boundary, entry);
  return complete(results);
}

/// How an entry of a port map cuts an input into a part for each turn, or joins an output from them.
struct Slicing {
  std::int64_t axis, start, end, stride, part;

  explicit Slicing(pugi::xml_node entry) {
    const auto number = [&](const char* name, std::int64_t fallback) {
      const auto value = entry.attribute(name).empty() ? fallback : parse_integer(entry.attribute(name).value());
      if (!value || *value < -max_elements || *value > max_elements) fail("its port map has no valid {}", name);
      return *value;
    };
    axis = number("axis", 0);
    start = number("start", 0);
    end = number("end", -1);
    stride = number("stride", 1);
    part = number("part_size", std::abs(stride));
    if (stride == 0 || part < 1) fail("its port map cuts parts of {} with a stride of {}", part, stride);
  }

  bool takes_each_in_order() const { return start == 0 && end == -1 && stride == 1 && part == 1; }

  /// [turns, part]. Both `start` and `end` are inside the range.
  Tensor positions(const Operand& whole) const {
    const std::int64_t size = whole.shape[normalise_axis(axis, whole.rank())];
    const auto inside = [&](std::int64_t at) {
      return std::max<std::int64_t>(std::min(at < 0 ? at + size : at, size - 1), 0);
    };
    const std::int64_t low = std::min(inside(start), inside(end));
    const std::int64_t span = std::min(size, std::abs(inside(end) - inside(start)) + 1);
    Tensor table = new_table(DataType::i64, {span < part ? 0 : (span - part) / std::abs(stride) + 1, part});
    for (std::int64_t i = 0; std::cmp_less(i, table.get_size()); ++i)
      table.data<std::int64_t>()[i] = low + (stride > 0 ? 0 : span - part) + i / part * stride + i % part;
    return table;
  }
};

/// Gives the body the turn's part of `whole`, and limits `turns` to the number of parts.
Value pass_in_parts(Layer& layer, LoopBuilder& loop, Value whole, const Slicing& slicing, Value& turns) {
  // The axis of the turns comes in front of that of a part's elements.
  const std::int64_t axis = slicing.axis < 0 ? slicing.axis - 1 : slicing.axis;
  const HostTable positions(DataType::i64, Shape{dynamic, slicing.part}, 1,
                            [slicing](Operands in) { return slicing.positions(in[0]); });
  const Value all = slicing.takes_each_in_order()
                        ? layer.add(Unsqueeze(), {whole, layer.list({axis + 1})})
                        : layer.add(Gather(), {whole, layer.add(positions, {whole}), layer.list({slicing.axis})});
  const Value parts = layer.add(Gather(), {layer.shape_of(all), layer.list({axis}), layer.list({0})});
  turns = layer.eltwise("Select", {layer.eltwise("Less", {turns, layer.scalar_like(turns, 0)}), parts,
                                   layer.eltwise("Minimum", {turns, parts})});
  return loop.pass_in_turn(all, axis);
}

/// Joins the entries along the first axis of `stack` on one of their own axes.
Value joined_parts(Layer& layer, Value stack, const Slicing& slicing) {
  const auto axis_of = [axis = slicing.axis](const Operand& all) { return 1 + normalise_axis(axis, all.rank() - 1); };
  const Restride move([axis_of](Operands in) {
    const Shape& x = in[0].shape;
    return regrouped(x, {x[0], product(x, 1, axis_of(in[0])), product(x, axis_of(in[0]), x.size())}, {1, 0, 2}, x);
  });
  const Value ordered = slicing.stride > 0 ? stack : layer.add(Reverse(), {stack, layer.list({0})});
  return layer.reshape(layer.add(move, {ordered}), rank_of(stack) == dynamic ? dynamic : rank_of(stack) - 1, {stack},
                       {}, [axis_of](Operands in) {
                         Shape shape = in[0].shape;
                         std::int64_t& size = shape[axis_of(in[0])];
                         size = element_count({shape[0], size});
                         return sizes(shape, 1, shape.size());
                       });
}

/// Connects the body's parameters. `handed_on` has, by a parameter's id, the result that it is in the next turn.
Boundary connect_parameters(Layer& layer, const LinkedLayer& linked, LoopBuilder& loop,
                            const std::map<std::string, std::string>& handed_on, Value& turns) {
  std::map<std::string, pugi::xml_node> parameters;
  for (const LinkedLayer& inner : linked.bodies[0]) {
    if (inner.type == "parameter") parameters[inner.xml.attribute("id").value()] = inner.xml;
  }
  Boundary boundary;
  for (const pugi::xml_node entry : linked.xml.child("port_map").children("input")) {
    const std::string id = inner_id(entry);
    if (!parameters.contains(id)) fail("its port map names layer {:.20}, which is no parameter of its body", id);
    Layer parameter(loop.body().model, parameters.at(id), {}, 1, DataType::f32);
    Value value;
    if (std::string_view(entry.attribute("purpose").value()) == "current_iteration") {
      const Shape ones(parameter.shape("shape").value_or(Shape{}).size(), 1);
      value = parameter.add(
          Reshape(false),
          {parameter.convert(loop.turn(), parameter.type("element_type", DataType::i64)), parameter.list(ones)});
    } else if (const Value outer = layer.inputs[port_position(linked, entry)]; handed_on.contains(id)) {
      value = loop.carry(outer, parameter.shape("shape"), parameter.name());
    } else {
      value =
          entry.attribute("axis").empty() ? loop.pass(outer) : pass_in_parts(layer, loop, outer, Slicing(entry), turns);
    }
    boundary[id] = {{value}, parameter.type("element_type", DataType::f32)};
  }
  return boundary;
}

}  // namespace

std::vector<Value> import_if(Layer& layer, const LinkedLayer& linked) {
  if (layer.inputs.empty()) fail("it has no condition");
  const Value condition = layer.inputs[0];
  if (const Tensor& known = condition->known; known && known.get_size() == 1 && known.get_integer(0) != unknown)
    return import_branch(layer, linked, known.get_integer(0) != 0 ? 0 : 1);
  std::vector<Value> results = import_branch(layer, linked, 0);
  const std::vector<Value> others = import_branch(layer, linked, 1);
  for (std::size_t i = 0; i < results.size(); ++i) results[i] = layer.add(Choose(), {results[i], others[i], condition});
  return results;
}

std::vector<Value> import_loop(Layer& layer, const LinkedLayer& linked) {
  const bool is_counted = linked.type == "loop";
  if (is_counted && layer.inputs.size() < 2) fail("it has no trip count and condition");
  const Value unlimited = layer.list({-1});
  Value turns = is_counted ? layer.convert(layer.inputs[0], DataType::i64) : unlimited;
  std::map<std::string, std::string> handed_on;
  for (const pugi::xml_node edge : linked.xml.child("back_edges").children("edge"))
    handed_on[edge.attribute("to-layer").value()] = edge.attribute("from-layer").value();

  LoopBuilder loop(layer);
  Boundary boundary = connect_parameters(layer, linked, loop, handed_on, turns);
  const Boundary parameters = boundary;
  import_layers(loop.body().model, linked.bodies[0], &boundary);
  if (!loop.body().model.variables.empty()) fail("state inside a loop's body is not supported");
  for (const auto& [parameter, result] : handed_on) {
    // The turn's number needs no edge.
    if (parameters.contains(parameter) && parameters.at(parameter).values[0]->as<ReadValue>() != nullptr)
      loop.hand_on(parameters.at(parameter).values[0], inner_result(boundary, result).values[0]);
  }

  Value go_on;
  std::vector<pugi::xml_node> kept;
  for (const pugi::xml_node entry : linked.xml.child("port_map").children("output")) {
    const Value result = mapped_result(layer, boundary, entry);
    if (std::string_view(entry.attribute("purpose").value()) == "execution_condition") go_on = result;
    if (entry.attribute("external_port_id").as_int() < 0) continue;
    kept.push_back(entry);
    entry.attribute("axis").empty() ? loop.keep_last(result) : loop.keep_all(result);
  }
  // A TensorIterator that cuts no input takes one turn.
  const std::vector<Value> results =
      loop.finish(turns == unlimited ? layer.list({1}) : turns, is_counted ? layer.inputs[1] : layer.list({1}), go_on);
  std::vector<Value> outputs(layer.outputs);
  for (std::size_t i = 0; i < kept.size(); ++i) {
    outputs[port_position(linked, kept[i])] =
        kept[i].attribute("axis").empty() ? results[i] : joined_parts(layer, results[i], Slicing(kept[i]));
  }
  return complete(outputs);
}

}  // namespace nibble::ir
