#include "graph/exec/program.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/text.hpp"
#include "graph/exec/host_constants.hpp"
#include "graph/exec/report.hpp"
#include "graph/exec/upload_weights.hpp"
#include "graph/passes/passes.hpp"
#include "graph/primitives/host_table.hpp"
#include "graph/primitives/loop.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"
#include "kernel_selector/catalogue.hpp"

namespace nibble::graph {

using Use = Primitive::Use;

std::size_t find_port(const std::vector<Port>& ports, std::string_view name, std::string_view what) {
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

Program::Program(Graph graph, selector::DeviceCaps device, Options options, bool is_body)
    : graph_(std::move(graph)),
      device_(std::move(device)),
      options_(std::move(options)),
      tuning_(load_tuning(device_, options_)) {
  parse_forced_kernels();
  PassSettings settings{{{device_, forced_everywhere_, &tuning_}, *options_.precision}, *options_.fusion};
  settings.forced_by_node = forced_by_node_;
  if (!options_.force_layout.empty()) settings.forced_layout = selector::parse_layout(options_.force_layout);
  int number = 0;
  run_passes(graph_, settings, [&](std::string_view pass) {
    if (options_.dump_dir.empty()) return;
    write_file(options_.dump_dir / "graphs" / fmt::format("{:02}-{}.txt", number++, pass), to_text(graph_));
  });
  nodes_ = graph_.nodes();
  place_nodes();
  compile_bodies();
  stacks_ = find_layer_stacks(nodes_);
  stack_of_.resize(nodes_.size());
  for (const LayerStack& stack : stacks_) {
    for (const Node* node : stack.nodes) stack_of_[node->index] = &stack;
  }

  for (const auto& [name, kernel] : forced_by_node_) {
    if (!is_body && !runs_kernels_for(name))
      fail("cannot force {}: no node that runs a kernel is named '{}'. `nibble explain` lists them", kernel, name);
  }
}

void Program::compile_bodies() {
  for (const Node* node : nodes_) {
    const auto* loop = node->as<Loop>();
    if (loop == nullptr) continue;
    Options options = options_;
    if (!options.dump_dir.empty()) options.dump_dir /= fmt::format("body-{}", loop->body);
    Graph& body = graph_.bodies[loop->body];
    body.folding_room = graph_.folding_room;
    bodies_[node] = std::make_shared<Program>(std::move(body), device_, options, true);
    graph_.folding_room = bodies_[node]->graph_.folding_room;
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

void Program::place_nodes() {
  constexpr std::int64_t most_uploaded_elements = 64;
  placements_.resize(nodes_.size());
  for (const Node* node : nodes_) {
    Placement& own = placements_[node->index];
    own.device_readers.resize(node->types.size());
    const std::int64_t count = node->shape ? element_count(*node->shape) : dynamic;
    own.host_computable = node->primitive->runs_on_host() || node->as<Parameter>() != nullptr;
    own.from_shapes = node->primitive->runs_on_host() &&
                      ((count != dynamic && count <= most_uploaded_elements) || node->as<ShapeOf>() != nullptr);
    for (std::size_t i = 0; i < node->inputs.size(); ++i) {
      if (!node->inputs[i] || node->primitive->use_of(i) == Use::shape) continue;
      own.host_computable = own.host_computable && placement(*node->inputs[i].node).host_computable;
      own.from_shapes = own.from_shapes && placement(*node->inputs[i].node).from_shapes;
    }
    if (node->as<HostTable>() != nullptr) own.host_computable = own.from_shapes = true;
  }

  for (const Port& port : graph_.outputs) placements_[port.node->index].device = true;
  for (const Node* sink : graph_.sinks) placements_[sink->index].device = true;
  std::for_each(nodes_.rbegin(), nodes_.rend(), [&](const Node* node) {
    Placement& own = placements_[node->index];
    own.host = own.host || (own.device && own.from_shapes);
    own.device = own.device || (own.host && !own.host_computable);
    for (std::size_t i = 0; i < node->inputs.size(); ++i) {
      const Value input = node->inputs[i];
      const Use use = node->primitive->use_of(i);
      if (!input || use == Use::shape) continue;
      Placement& source = placements_[input->index];
      source.host = source.host || use == Use::host_value || (own.host && own.host_computable);
      if (use != Use::data || !own.runs_on_device()) continue;
      source.device = true;
      ++source.device_readers[input.port];
    }
  });
}

bool Program::has_kernels(const Node& node) const {
  const bool provided = node.inputs.empty() || node.as<ReadValue>() != nullptr || node.as<KvCache>() != nullptr ||
                        node.as<KeyPadding>() != nullptr || node.as<Loop>() != nullptr ||
                        node.as<LoopResult>() != nullptr;
  const bool passes_on =
      node.as<Result>() != nullptr || node.as<Assign>() != nullptr || node.as<ViewPrimitive>() != nullptr;
  return placement(node).runs_on_device() && !provided && !passes_on;
}

bool Program::is_dumped(const Node& node) const {
  return std::ranges::any_of(options_.dump_tensors,
                             [&](const std::string& part) { return node.name.find(part) != std::string::npos; });
}

void Program::add_forced(const Node& node, selector::Context& context) const {
  const auto [first, end] = forced_by_node_.equal_range(node.name);
  for (auto entry = first; entry != end; ++entry) context.forced.push_back(entry->second);
}

void Program::offer_stack(selector::Selection& selection, const Node& node, Operands in) const {
  const LayerStack& stack = *stack_of(node);
  selector::Decoder decoder = stack.describe(product(in[0].shape, 0, in[0].shape.size() - 1), *options_.precision);
  selector::Context context{device_, forced_everywhere_};
  for (const Node* member : stack.nodes) {
    add_forced(*member, context);
    if (is_dumped(*member)) decoder.hindrance = fmt::format("the output of '{}' is dumped", member->name);
  }
  stack.offer(selection, node, std::move(decoder), context);
}

selector::Selection Program::select(const Node& node, Operands in, const Shape& out) const try {
  SelectionContext context{{device_, forced_everywhere_, &tuning_}, *options_.precision};
  add_forced(node, context);
  selector::Selection selection = node.primitive->select(in, out, context);
  if (stack_of(node) != nullptr) offer_stack(selection, node, in);
  if (!forced_by_node_.contains(node.name)) return selection;
  const std::string& forced = context.forced.back();
  const bool separates = stack_of(node) != nullptr && forced == selector::Decoder::separate;
  if (forced != "reference" && !separates && selection.winner().kernel != forced)
    fail("the forced kernel {} cannot serve it: that is a kernel of another primitive", forced);
  return selection;
} catch (const Error&) {
  rethrow_for(node);
}

void Program::load(std::shared_ptr<const ocl::Runtime> runtime) {
  runtime_ = std::move(runtime);
  constants_.resize(nodes_.size());
  ocl::Stream stream(runtime_);
  std::vector<Node*> holders;
  std::vector<const Weights*> matrices;
  for (Node* node : nodes_) {
    if (!placement(*node).device) continue;
    if (const auto* constant = node->as<Constant>()) constants_[node->index] = stream.upload(constant->value);
    if (const auto* weights = node->as<Weights>()) {
      holders.push_back(node);
      matrices.push_back(weights);
    }
  }
  stream.finish();
  const std::vector<DeviceWeights> uploaded = upload_weights(matrices, runtime_);
  for (std::size_t i = 0; i < holders.size(); ++i) {
    constants_[holders[i]->index] = uploaded[i].buffer;
    auto weights = std::make_shared<Weights>(matrices[i]->format, std::vector<WeightRows>{});
    weights->largest_scale = uploaded[i].largest_scale;
    holders[i]->primitive = weights;
  }
  keep_only_host_constants(*this);
  for (const auto& [loop, body] : bodies_) body->load(runtime_);
}

std::int64_t Program::weight_bytes() const {
  std::int64_t bytes = 0;
  for (const ocl::Buffer& buffer : constants_) bytes += static_cast<std::int64_t>(buffer.size());
  for (const auto& [loop, body] : bodies_) bytes += body->weight_bytes();
  return bytes;
}

void Program::assume_shapes(const std::map<std::string, Shape>& shapes) {
  for (const auto& [name, shape] : shapes) {
    Node& node = *graph_.inputs[find_port(graph_.inputs, name, "input")].node;
    node.as<Parameter>()->check_shape(name, shape);
    node.primitive = std::make_shared<Parameter>(node.types[0], shape);
  }
  for (Node* node : nodes_) {
    Graph::infer(*node);
    if (node->as<ReadValue>() != nullptr && !node->shape && node->input(0)) node->shape = node->inputs[0]->shape;
    if (node == graph_.first_position) node->known = Tensor(DataType::i64, {1});
  }
  for (const auto& [loop, body] : bodies_) {
    std::map<std::string, Shape> passed;
    for (std::size_t i = 1; i < body->graph_.inputs.size(); ++i) {
      if (const auto& shape = loop->inputs[Loop::first_data_input + i - 1]->shape)
        passed[body->graph_.inputs[i].names[0]] = *shape;
    }
    body->assume_shapes(passed);
  }
}

}  // namespace nibble::graph
