#include "tools/models/ir_builder.hpp"

#include <cerrno>
#include <fstream>
#include <sstream>
#include <utility>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/parallel.hpp"
#include "base/text.hpp"

namespace nibble::models {
namespace {

pugi::xml_node output_port(pugi::xml_node layer, int port) {
  return layer.child("output").find_child_by_attribute("id", std::to_string(port).c_str());
}

}  // namespace

IrBuilder::IrBuilder(std::filesystem::path folder) : folder_(std::move(folder)) {
  pugi::xml_node net = document_.append_child("net");
  net.append_attribute("name") = "model";
  net.append_attribute("version") = 11;
  layers_ = net.append_child("layers");
  edges_ = net.append_child("edges");
}

IrBuilder::Port IrBuilder::op(const std::string& type, const std::vector<Port>& inputs, const Attributes& attributes,
                              int outputs) {
  const auto id = static_cast<int>(by_id_.size());
  pugi::xml_node layer = by_id_.emplace_back(layers_.append_child("layer"));
  layer.append_attribute("id") = id;
  layer.append_attribute("name") = fmt::format("{}_{}", type, id).c_str();
  layer.append_attribute("type") = type.c_str();
  layer.append_attribute("version") = "opset13";
  pugi::xml_node data = layer.append_child("data");
  for (const auto& [name, value] : attributes) data.append_attribute(name.c_str()) = value.c_str();

  int port = 0;
  pugi::xml_node ports = layer.append_child("input");
  for (const Port input : inputs) {
    pugi::xml_node edge = edges_.append_child("edge");
    edge.append_attribute("from-layer") = input.layer;
    edge.append_attribute("from-port") = input.port;
    edge.append_attribute("to-layer") = id;
    edge.append_attribute("to-port") = port;
    ports.append_child("port").append_attribute("id") = port++;
  }
  ports = layer.append_child("output");
  for (int i = 0; i < outputs; ++i) {
    pugi::xml_node output = ports.append_child("port");
    output.append_attribute("id") = port + i;
    output.append_attribute("precision") = "UNSPECIFIED";
  }
  return {id, port};
}

IrBuilder::Port IrBuilder::parameter(const std::string& name, DataType type, const std::string& shape) {
  const Port port =
      named(op("Parameter", {}, {{"shape", shape}, {"element_type", std::string(to_string(type))}}), name);
  output_port(by_id_.back(), 0).append_attribute("names") = name.c_str();
  return port;
}

IrBuilder::Port IrBuilder::place(DataType type, const Shape& shape) {
  const std::size_t bytes = byte_size(type, shape);
  const std::string sizes = to_string(shape);
  const std::size_t offset = std::exchange(bin_size_, bin_size_ + bytes);
  return op("Const", {},
            {{"element_type", std::string(to_string(type))},
             {"shape", sizes.substr(1, sizes.size() - 2)},
             {"offset", std::to_string(offset)},
             {"size", std::to_string(bytes)}});
}

IrBuilder::Port IrBuilder::constant(DataType type, const Shape& shape, Fill fill) {
  deferred_.push_back({type, static_cast<std::size_t>(element_count(shape)), bin_size_, std::move(fill)});
  return place(type, shape);
}

IrBuilder::Port IrBuilder::constant(const Tensor& tensor) {
  small_.emplace_back(bin_size_, tensor.clone());
  return place(tensor.get_element_type(), tensor.get_shape());
}

IrBuilder::Port IrBuilder::integers(const std::vector<std::int64_t>& values, DataType type) {
  return constant(Tensor::from_integers(type, {std::ssize(values)}, values));
}

IrBuilder::Port IrBuilder::scalar(double value, DataType type, std::size_t rank) {
  return constant(Tensor::from_floats(type, Shape(rank, 1), {&value, 1}));
}

IrBuilder::Port IrBuilder::loop(Port turns, const std::vector<Port>& sliced, int axis, const std::vector<Port>& carried,
                                const std::function<std::vector<Port>(const std::vector<Port>&)>& body) {
  std::vector<Port> inputs{turns, scalar(1, DataType::boolean)};
  inputs.insert(inputs.end(), sliced.begin(), sliced.end());
  inputs.insert(inputs.end(), carried.begin(), carried.end());
  const Port outputs = op("Loop", inputs, {}, static_cast<int>(carried.size()));
  pugi::xml_node map = by_id_.back().append_child("port_map");
  pugi::xml_node back_edges = by_id_.back().append_child("back_edges");
  pugi::xml_node inner = by_id_.back().append_child("body");
  const auto outer_layers = std::exchange(layers_, inner.append_child("layers"));
  const auto outer_edges = std::exchange(edges_, inner.append_child("edges"));
  const auto connect = [&](const char* kind, int port, int layer) {
    pugi::xml_node entry = map.append_child(kind);
    entry.append_attribute("external_port_id") = port;
    entry.append_attribute("internal_layer_id") = layer;
    return entry;
  };

  std::vector<Port> parameters{op("Parameter", {}, {{"shape", ""}, {"element_type", "i32"}})};
  connect("input", -1, parameters[0].layer).append_attribute("purpose") = "current_iteration";
  for (std::size_t i = 2; i < inputs.size(); ++i) {
    parameters.push_back(
        op("Parameter", {}, {{"shape", i < 2 + sliced.size() ? "..." : "?,?,?,?"}, {"element_type", "f32"}}));
    pugi::xml_node entry = connect("input", static_cast<int>(i), parameters.back().layer);
    if (i < 2 + sliced.size()) entry.append_attribute("axis") = axis;
  }
  for (int i = 0; const Port next : body(parameters)) {
    const int result = op("Result", {next}, {}, 0).layer;
    connect("output", outputs.port + i, result);
    pugi::xml_node edge = back_edges.append_child("edge");
    edge.append_attribute("from-layer") = result;
    edge.append_attribute("to-layer") = parameters.at(1 + sliced.size() + static_cast<std::size_t>(i++)).layer;
  }
  layers_ = outer_layers;
  edges_ = outer_edges;
  return outputs;
}

IrBuilder::Port IrBuilder::named(Port port, const std::string& name) {
  by_id_.at(static_cast<std::size_t>(port.layer)).attribute("name") = name.c_str();
  return port;
}

void IrBuilder::result(Port port, const std::string& name) {
  pugi::xml_node output = output_port(by_id_.at(static_cast<std::size_t>(port.layer)), port.port);
  if (!name.empty() && !output.attribute("names")) output.append_attribute("names") = name.c_str();
  op("Result", {port}, {}, 0);
  if (!name.empty()) by_id_.back().append_attribute("output_names") = name.c_str();
}

void IrBuilder::write_constants(const std::filesystem::path& file) const {
  write_file(file, "");
  if (const std::uintmax_t free = std::filesystem::space(folder_).available; bin_size_ > free)
    fail("the weights take {:.1f} GB, and {} has room for {:.1f} GB", 1e-9 * bin_size_, folder_.string(), 1e-9 * free);
  std::vector<std::pair<const Deferred*, std::size_t>> pieces;
  for (const Deferred& constant : deferred_) {
    for (std::size_t number = 0; number * piece_size < constant.count; ++number) pieces.emplace_back(&constant, number);
  }
  std::vector<std::ofstream> streams(worker_count(pieces.size(), pieces.size()));
  for (std::ofstream& stream : streams) stream.open(file, std::ios::binary | std::ios::in);
  const auto write = [&](std::size_t worker, std::size_t offset, const Tensor& tensor) {
    std::ofstream& stream = streams[worker];
    stream.seekp(static_cast<std::streamoff>(offset));
    stream.write(tensor.data<char>(), static_cast<std::streamsize>(tensor.get_byte_size()));
    if (!stream.flush()) fail("cannot write {}: {}", file.string(), std::generic_category().message(errno));
  };
  for (const auto& [offset, tensor] : small_) write(0, offset, tensor);
  parallel_for(pieces.size(), streams.size(), [&](std::size_t job, std::size_t worker) {
    const auto& [constant, number] = pieces[job];
    const auto count = static_cast<std::int64_t>(std::min(piece_size, constant->count - number * piece_size));
    Tensor piece(constant->type, {count});
    constant->fill(number, piece);
    write(worker, constant->offset + number * byte_size(constant->type, {piece_size}), piece);
  });
}

std::filesystem::path IrBuilder::save() {
  write_constants(folder_ / "openvino_model.bin");
  std::ostringstream xml;
  document_.save(xml);
  write_file(folder_ / "openvino_model.xml", xml.str());
  return folder_;
}

}  // namespace nibble::models
