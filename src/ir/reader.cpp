#include "src/ir/reader.hpp"

#include <algorithm>
#include <set>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/text.hpp"
#include "src/ir/import.hpp"
#include "src/ir/join_parts.hpp"
#include "src/ir/model_path.hpp"

namespace nibble::ir {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t largest_xml = std::size_t{1} << 30;
constexpr std::string_view lfs_advice = "is a Git LFS pointer, not the file itself: run `git lfs pull`";

bool is_lfs_pointer(std::string_view bytes) {
  return bytes.size() < 1024 && bytes.starts_with("version https://git-lfs");
}

/// The layers, and those in their bodies.
void list_all(const std::vector<LinkedLayer>& layers, std::vector<const LinkedLayer*>& all) {
  for (const LinkedLayer& layer : layers) {
    all.push_back(&layer);
    for (const std::vector<LinkedLayer>& body : layer.bodies) list_all(body, all);
  }
}

void check_operations(const std::vector<const LinkedLayer*>& layers) {
  std::map<std::string, std::pair<int, std::string>> missing;
  for (const LinkedLayer* layer : layers) {
    if (find_importer(layer->type) != nullptr || std::ranges::count(structural_types, layer->type, lower_case) > 0)
      continue;
    auto& [count, first] = missing[fmt::format("{:.80} ({:.40})", layer->xml.attribute("type").value(),
                                               layer->xml.attribute("version").value())];
    if (count++ == 0) first = layer->xml.attribute("name").value();
  }
  std::string list;
  for (const auto& [type, uses] : missing)
    list +=
        fmt::format("\n  {}: {} layer{}, such as '{:.200}'", type, uses.first, uses.first == 1 ? "" : "s", uses.second);
  if (!missing.empty()) fail("it uses operations that are not supported:{}", list);
}

void check_weights(const std::vector<const LinkedLayer*>& layers, const Tensor& weights, const std::string& name,
                   const std::string& missing) {
  std::int64_t needed = 0;
  for (const LinkedLayer* layer : layers) {
    if (layer->type != "const" && layer->type != "constant") continue;
    const auto offset = parse_integer(layer->xml.child("data").attribute("offset").value());
    const auto size = parse_integer(layer->xml.child("data").attribute("size").value());
    if (!offset || !size || std::min(*offset, *size) < 0 || std::max(*offset, *size) > 8 * max_elements)
      fail("{} has no valid offset and size", describe(layer->xml));
    if (*size > 0) needed = std::max(needed, *offset + *size);
  }
  if (needed == 0) return;
  if (!weights) fail("it needs {} bytes of weights: {}", needed, missing);
  const bool is_pointer = is_lfs_pointer({weights.data<char>(), weights.get_size()});
  if (is_pointer || std::cmp_less(weights.get_size(), needed)) {
    fail("{} has {} bytes and the model needs {}: it {}", name, weights.get_size(), needed,
         is_pointer ? lfs_advice : "is cut short, or belongs to another model");
  }
}

/// Version 10 calls an input or output after its layer, with the port's position if the layer has several. These names
/// come last, and never take one that another port has.
void add_layer_names(const std::vector<LinkedLayer>& layers, graph::Graph& graph) {
  std::set<std::string> taken;
  for (const std::vector<graph::Port>* ports : {&graph.inputs, &graph.outputs}) {
    for (const graph::Port& port : *ports) taken.insert(port.names.begin(), port.names.end());
  }
  auto input = graph.inputs.begin();
  auto output = graph.outputs.begin();
  for (const LinkedLayer& layer : layers) {
    if (layer.type != "parameter" && layer.type != "result") continue;
    const bool is_input = layer.type == "parameter";
    const LinkedLayer& source = is_input ? layer : layers[layer.inputs[0].layer];
    std::string name = source.xml.attribute("name").value();
    if (source.outputs.size() > 1) name += fmt::format(".{}", layer.inputs[0].output);
    graph::Port& port = is_input ? *input++ : *output++;
    if (!name.empty() && taken.insert(name).second) port.names.push_back(name);
  }
}

graph::Graph read_xml(const fs::path& xml_path) {
  const fs::path bin_path = fs::path(xml_path).replace_extension(".bin");
  const MappedFile xml(xml_path);
  Tensor weights;
  std::string missing;
  try {
    const auto file = std::make_shared<MappedFile>(bin_path);
    weights = Tensor(DataType::u8, {std::ssize(file->bytes())}, const_cast<char*>(file->bytes().data()), file);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    missing = error.what();
  }
  try {
    return parse_model(xml.bytes(), weights, bin_path.string(), missing);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail("cannot load {}: {}", xml_path.string(), error.what());
  }
}

}  // namespace

graph::Graph parse_model(std::string_view xml, const Tensor& weights, const std::string& weights_name,
                         const std::string& missing_weights) {
  if (is_lfs_pointer(xml)) fail("it {}", lfs_advice);
  if (xml.size() > largest_xml) fail("it has {} bytes; the limit is {}", xml.size(), largest_xml);
  pugi::xml_document document;
  if (const pugi::xml_parse_result parsed = document.load_buffer(xml.data(), xml.size()); !parsed) {
    fail("it is cut short or is not XML: {} at byte {} of {}", lower_case(parsed.description()), parsed.offset,
         xml.size());
  }
  const pugi::xml_node net = document.child("net");
  if (!net) fail("it is not OpenVINO IR: it has no <net>");
  const std::string_view version = trim(net.attribute("version").value());
  if (version != "10" && version != "11") fail("its IR version is {:.20}; versions 10 and 11 are supported", version);

  const std::vector<LinkedLayer> layers = link_layers(net);
  std::vector<const LinkedLayer*> all;
  list_all(layers, all);
  check_operations(all);
  check_weights(all, weights, weights_name, missing_weights);
  Layer::Model model{{}, weights, {}};
  // That is enough to decompress every weight, and bounds what a small file costs.
  model.graph.folding_room += 16 * static_cast<std::int64_t>(weights.get_size());
  import_layers(model, layers);
  if (model.graph.outputs.empty()) fail("it has no Result layer");
  if (version == "10") add_layer_names(layers, model.graph);
  return std::move(model.graph);
}

graph::Graph read_model(const fs::path& path) {
  const fs::path xml_path = find_xml(path);
  graph::Graph graph = read_xml(xml_path);
  if (xml_path != path / language_model_name) return graph;
  try {
    join_parts(graph,
               [&](std::string_view part) { return read_xml(path / fmt::format("openvino_{}_model.xml", part)); });
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail("cannot join the parts of {}: {}", path.string(), error.what());
  }
  return graph;
}

}  // namespace nibble::ir
