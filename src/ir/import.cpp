#include "src/ir/import.hpp"

#include <algorithm>

#include "base/elements.hpp"
#include "base/fail.hpp"
#include "base/text.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/sources.hpp"
#include "src/ir/control_flow.hpp"

namespace nibble::ir {
namespace {

using graph::Value;

/// Splits at commas, but for those written "\,".
std::vector<std::string> port_names(std::string_view text) {
  std::vector<std::string> names(1);
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == ',') {
      names.emplace_back();
    } else {
      names.back() += text.substr(i).starts_with("\\,") ? text[++i] : text[i];
    }
  }
  std::erase(names, "");
  return names;
}

Value import_parameter(Layer& layer, const LinkedLayer& linked) {
  const DataType type = layer.declared_type = layer.type("element_type");
  if (is_packed(type)) fail("a tensor of {} can only be a constant", to_string(type));
  if (linked.outputs.size() != 1) fail("it has {} outputs", linked.outputs.size());
  // Devices may lack f64, so the host converts it.
  const Value value =
      layer.add(graph::Parameter(type == DataType::f64 ? DataType::f32 : type, layer.shape("shape")), {});
  std::vector<std::string> names = port_names(linked.outputs[0].attribute("names").value());
  if (names.empty()) names.push_back(layer.name());
  layer.model.graph.inputs.push_back({names, type, value.node});
  return layer.convert(value, type);
}

void import_result(Layer& layer, const LinkedLayer& linked, const std::vector<LinkedLayer>& layers) {
  if (layer.inputs.size() != 1) fail("it has {} inputs", layer.inputs.size());
  Value value = layer.inputs[0];
  const DataType type = is_floating(value.type()) ? layer.declared_type : value.type();
  if (is_packed(type)) fail("an output cannot be {}", to_string(type));
  if (type != value.type() && type != DataType::f64) value = layer.add(graph::Eltwise::convert(type), {value});
  std::vector<graph::Port>& outputs = layer.model.graph.outputs;
  std::vector<std::string> names = port_names(linked.xml.attribute("output_names").value());
  for (const std::string& name :
       port_names(layers[linked.inputs[0].layer].outputs[linked.inputs[0].output].attribute("names").value())) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  if (names.empty()) names.push_back(fmt::format("output_{}", outputs.size()));
  outputs.push_back({names, type, layer.add(graph::Result(), {value}).node});
}

Imported import_layer(Layer::Model& model, const std::vector<LinkedLayer>& layers, const std::vector<Imported>& earlier,
                      Boundary* boundary) {
  const LinkedLayer& linked = layers[earlier.size()];
  std::vector<Value> inputs;
  std::optional<DataType> declared_type;
  for (const auto [layer, output] : linked.inputs) {
    if (output >= earlier[layer].values.size())
      fail("it reads an output that {} does not give", describe(layers[layer].xml));
    inputs.push_back(earlier[layer].values[output]);
    if (!declared_type && is_floating(inputs.back().type())) declared_type = earlier[layer].declared_type;
  }
  Layer layer(model, linked.xml, inputs, linked.outputs.size(), declared_type.value_or(DataType::f32));
  for (const LinkedLayer::Source source : linked.inputs)
    layer.declared_types.push_back(earlier[source.layer].declared_type);
  const bool reads_packed = std::ranges::any_of(inputs, [](Value input) { return bit_width(input.type()) < 8; });
  if (reads_packed && linked.type != "convert" && linked.type != "shapeof")
    fail("a 4-bit constant must be converted first");
  std::vector<Value> values;
  if (boundary != nullptr && (linked.type == "parameter" || linked.type == "result")) {
    const std::string id = linked.xml.attribute("id").value();
    if (linked.type == "result" && inputs.size() == 1) (*boundary)[id] = {inputs, layer.declared_type};
    if (!boundary->contains(id)) fail("it is not connected");
    return boundary->at(id);
  }
  if (linked.type == "if") {
    values = import_if(layer, linked);
  } else if (!linked.bodies.empty()) {
    values = import_loop(layer, linked);
  } else if (linked.type == "parameter") {
    values = {import_parameter(layer, linked)};
  } else if (linked.type == "result") {
    import_result(layer, linked, layers);
  } else {
    const Importer& importer = *find_importer(linked.type);
    if (inputs.size() < importer.least_inputs || inputs.size() > importer.most_inputs) {
      fail("it has {} inputs and takes {} to {}", inputs.size(), importer.least_inputs, importer.most_inputs);
    }
    values = importer.import(layer);
  }
  return {values, layer.declared_type};
}

}  // namespace

void import_layers(Layer::Model& model, const std::vector<LinkedLayer>& layers, Boundary* boundary) {
  std::vector<Imported> imported;
  for (const LinkedLayer& layer : layers) {
    try {
      imported.push_back(import_layer(model, layers, imported, boundary));
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      // A failure in shape inference starts with the node's name, which is the layer's.
      const std::string_view message = error.what();
      const std::string named = fmt::format("'{}': ", layer.xml.attribute("name").value());
      const std::size_t at = message.find(named);
      fail("{}: {}", describe(layer.xml), at == std::string_view::npos ? message : message.substr(at + named.size()));
    }
  }
}

}  // namespace nibble::ir
