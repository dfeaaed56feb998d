#include "graph/exec/program.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/text.hpp"
#include "graph/exec/host_constants.hpp"
#include "graph/exec/report.hpp"
#include "graph/exec/upload_weights.hpp"
#include "graph/passes/expanded_weights.hpp"
#include "graph/passes/layers.hpp"
#include "graph/passes/page_kv_caches.hpp"
#include "graph/passes/passes.hpp"
#include "graph/primitives/loop.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/sources.hpp"
#include "kernel_selector/catalogue.hpp"
#include "kernel_selector/decoder/decoder.hpp"

namespace nibble::graph {

namespace {

using Source = Needs::Source;

/// What a cut leaves room for, unless the options bound the KV cache.
constexpr std::int64_t usual_kv_tokens = 8192;

bool serves_regions(const std::string& name) {
  return std::ranges::any_of(kernels(selector::Decoder{}), [&](const auto* kernel) { return kernel->name == name; });
}

}  // namespace

std::size_t find_port(std::span<const Port> ports, std::string_view name, std::string_view what) {
  std::vector<std::string> known;
  for (std::size_t i = 0; i < ports.size(); ++i) {
    if (std::ranges::count(ports[i].names, name) > 0) return i;
    known.push_back(ports[i].names.front());
  }
  fail("the model has no {} '{}'; it has {}", what, name, known.empty() ? "none" : join(known));
}

std::filesystem::path tuning_path(const selector::DeviceCaps& device, const Options& options) {
  if (options.cache_dir.empty()) return {};
  return options.cache_dir / "tuning" / safe_file_name(fmt::format("{} on {}.json", device.name, device.platform));
}

selector::Tuning load_tuning(const selector::DeviceCaps& device, const Options& options) {
  const std::filesystem::path path = tuning_path(device, options);
  std::error_code ignored;
  try {
    return exists(path, ignored) ? selector::parse_tuning(read_file(path)) : selector::Tuning{};
  } catch (const Error& error) {
    fail("cannot use the tuning results {}: {}. Remove the file, or name another cache folder", path.string(),
         error.what());
  }
}

Program::Program(Graph graph, std::vector<Target> targets, Options options, std::optional<std::size_t> body_in)
    : graph_(std::move(graph)), targets_(std::move(targets)), body_in_(body_in), options_(std::move(options)) {
  const bool is_body = body_in_.has_value();
  for (const Target& target : targets_) tunings_.push_back(load_tuning(target.caps, options_));
  parse_forced_kernels();
  rewrite();
  nodes_ = graph_.nodes();
  for (std::size_t i = 0; i < graph_.inputs.size(); ++i) input_of_[graph_.inputs[i].node] = i;
  placements_ = place_nodes(graph_);
  for (const Node* node : nodes_) {
    can_replay_ &= !placement(*node).is_read_back() && !node->primitive->needs().shapes_from_data;
  }
  compile_bodies();
  regions_ = find_regions(graph_, placements_);
  region_of_.resize(nodes_.size());
  for (const Region& region : regions_) {
    for (const Node* node : region.nodes) region_of_[node->index] = &region;
  }

  for (const std::string& kernel : forced_everywhere_) {
    if (!is_body && regions_.empty() && serves_regions(kernel) && kernel != selector::Decoder::separate)
      fail("the forced kernel {} cannot serve this model: it has no fused decoder layer", kernel);
  }
  for (const auto& [name, kernel] : forced_by_node_) {
    if (!is_body && !runs_kernels_for(name))
      fail("cannot force {}: no node that runs a kernel is named '{}'. `nibble explain` lists them", kernel, name);
  }
}

void Program::rewrite() {
  const DataType usual_storage = options_.precision == Precision::f32 ? DataType::f32 : DataType::f16;
  const DataType storage = options_.kv_cache_type.value_or(usual_storage);
  selector::DeviceCaps common = device(first_part());
  PassSettings settings{{{common, forced_everywhere_, &tunings_[first_part()]}, *options_.precision}, *options_.fusion};
  for (std::size_t part = 0; part < parts() && parts() > 1 && !body_in_; ++part) {
    const Target& target = targets_[part];
    settings.parts.push_back({{{target.caps, forced_everywhere_, &tunings_[part]}, *options_.precision},
                              target.free_bytes(),
                              target.most_weights});
    common.max_allocation = std::min(common.max_allocation, target.caps.max_allocation);
    // Narrow tensors cannot cross a cut.
    common.ptx = 0;
  }
  settings.kv_bytes_per_element =
      static_cast<double>(byte_size(storage, {options_.kv_cache_tokens.value_or(usual_kv_tokens)}));
  settings.forced_by_node = forced_by_node_;
  settings.dumps_tensors = !options_.dump_tensors.empty();
  if (!options_.force_layout.empty()) settings.forced_layout = selector::parse_layout(options_.force_layout);
  int number = 0;
  const auto dump = [&](std::string_view pass) {
    if (options_.dump_dir.empty()) return;
    write_file(options_.dump_dir / "graphs" / fmt::format("{:02}-{}.txt", number++, pass), to_text(graph_));
  };
  run_passes(graph_, settings, dump);
  kv_ = page_kv_caches(graph_, storage);
  graph_.tidy();
  for (Node* node : graph_.nodes()) node->part = body_in_.value_or(node->part);
  for (Variable& variable : graph_.variables) variable.part = body_in_.value_or(variable.part);
  dump("page_kv_caches");
  if (body_in_ || !targets_[0].keep_share) return;
  targets_[0].keep_share(graph_);
  graph_.tidy();
  dump("keep_share");
}

std::span<const Port> Program::declared_inputs() const {
  return {graph_.inputs.begin(),
          std::ranges::find_if(graph_.inputs, [](const Port& port) { return bool(port.preset); })};
}

void Program::compile_bodies() {
  for (const Node* node : nodes_) {
    const Needs needs = node->primitive->needs();
    if (needs.source != Source::loop) continue;
    Options options = options_;
    if (!options.dump_dir.empty()) options.dump_dir /= fmt::format("body-{}", needs.index);
    Graph& body = graph_.bodies[needs.index];
    body.folding_room = graph_.folding_room;
    bodies_[node] = std::make_shared<Program>(std::move(body), targets_, options, node->part);
    graph_.folding_room = bodies_[node]->graph_.folding_room;
    // A body gets its inputs from the device, all but the turn's number.
    const Program& inner = *bodies_[node];
    can_replay_ &= inner.can_replay_ && std::ranges::none_of(inner.declared_inputs().subspan(1), [&](const Port& port) {
                     return inner.placement(*port.node).host;
                   });
  }
}

bool Program::runs_kernels_for(const std::string& name) const {
  return std::ranges::any_of(nodes_, [&](const Node* node) {
    return bodies_.contains(node) ? body(*node)->runs_kernels_for(name) : node->name == name && has_kernels(*node);
  });
}

void Program::parse_forced_kernels() {
  for (const std::string& entry : options_.force_kernel) {
    const std::size_t equals = entry.rfind('=');
    const std::string kernel = entry.substr(equals + 1);
    selector::check_kernel_name(kernel);
    if (equals == std::string::npos) {
      forced_everywhere_.push_back(kernel);
    } else {
      forced_by_node_.emplace(entry.substr(0, equals), kernel);
    }
  }
}

bool Program::has_kernels(const Node& node) const {
  return placement(node).runs_on_device() && node.primitive->needs().source == Source::kernels;
}

bool Program::is_dumped(const Node& node) const {
  return std::ranges::any_of(options_.dump_tensors,
                             [&](const std::string& part) { return node.name.find(part) != std::string::npos; });
}

SelectionContext Program::context_for(std::span<const Node* const> nodes) const {
  const std::size_t part = nodes.empty() ? first_part() : nodes.front()->part;
  SelectionContext context{{device(part), forced_everywhere_, &tunings_[part]}, *options_.precision};
  for (const Node* node : nodes) {
    const auto [first, end] = forced_by_node_.equal_range(node->name);
    for (auto entry = first; entry != end; ++entry) context.forced.push_back(entry->second);
  }
  return context;
}

selector::Selection Program::select(const Node& node, Operands in, const Shape& out) const try {
  const SelectionContext context = context_for(std::array{&node});
  selector::Selection selection = node.primitive->select(in, out, context);
  if (!forced_by_node_.contains(node.name)) return selection;
  const std::string& forced = context.forced.back();
  const bool for_its_region = region_of(node) != nullptr && serves_regions(forced);
  if (forced != "reference" && !for_its_region && selection.winner().kernel != forced)
    fail("the forced kernel {} cannot serve it: that is a kernel of another primitive", forced);
  return selection;
} catch (const Error&) {
  rethrow_for(node);
}

void Program::load(const ocl::Runtimes& runtimes) {
  if (!graph_.expanded_weights.empty()) fmt::print(stderr, "nibble: {}\n", expansion_warning(graph_.expanded_weights));
  runtimes_ = runtimes;
  constants_.resize(nodes_.size());
  for (std::size_t part = 0; part < parts(); ++part) load(part);
  keep_only_host_constants(*this);
  for (const auto& [loop, body] : bodies_) body->load(runtimes);
}

void Program::load(std::size_t part) {
  ocl::Stream stream(runtime(part));
  std::vector<Node*> holders;
  std::vector<const Weights*> matrices;
  for (Node* node : nodes_) {
    if (!placement(*node).device || node->part != part) continue;
    if (const auto* constant = node->as<Constant>()) constants_[node->index] = stream.upload(constant->value);
    if (const auto* weights = node->as<Weights>()) {
      holders.push_back(node);
      matrices.push_back(weights);
    }
  }
  stream.finish();
  const std::vector<DeviceWeights> uploaded = upload_weights(matrices, runtime(part));
  for (std::size_t i = 0; i < holders.size(); ++i) {
    constants_[holders[i]->index] = uploaded[i].buffer;
    auto weights = std::make_shared<Weights>(matrices[i]->format, std::vector<WeightRows>{});
    weights->largest_scale = uploaded[i].largest_scale;
    holders[i]->primitive = weights;
  }
}

std::string Program::device_names() const {
  std::vector<std::string> names;
  for (const Target& target : targets_) names.push_back(target.caps.name);
  return join(names, " + ");
}

std::int64_t Program::weight_bytes(std::optional<std::size_t> part) const {
  std::int64_t bytes = 0;
  for (const Node* node : nodes_)
    bytes += placement(*node).device && part.value_or(node->part) == node->part ? constant_bytes(*node) : 0;
  for (const auto& [loop, body] : bodies_) bytes += body->weight_bytes(part);
  return bytes;
}

void Program::assume_shapes(const std::map<std::string, Shape>& shapes) {
  for (const auto& [name, shape] : shapes) {
    Node& node = *graph_.inputs[find_port(declared_inputs(), name, "input")].node;
    check_input_shape(name, shape, node.shape);
    node.primitive = std::make_shared<Parameter>(node.types[0], shape);
  }
  for (Node* node : nodes_) {
    Graph::infer(*node);
    const Source source = node->primitive->needs().source;
    if (source == Source::variable && !node->shape && node->input(0)) node->shape = node->inputs[0]->shape;
    if (source == Source::input) node->known = graph_.inputs[input_of(*node)].preset;
  }
  for (const auto& [loop, body] : bodies_) {
    std::map<std::string, Shape> passed;
    for (std::size_t i = 1; i < body->declared_inputs().size(); ++i) {
      if (const auto& shape = loop->inputs[Loop::first_data_input + i - 1]->shape)
        passed[body->graph_.inputs[i].names[0]] = *shape;
    }
    body->assume_shapes(passed);
  }
}

}  // namespace nibble::graph
