#include "graph/exec/network.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/npy.hpp"
#include "graph/exec/loop_runner.hpp"
#include "graph/primitives/attention.hpp"

namespace nibble::graph {

Network::Network(std::shared_ptr<const Program> program, std::shared_ptr<SelectionDump> dump)
    : Network(std::move(program), std::move(dump), nullptr) {}

Network::Network(std::shared_ptr<const Program> program, Network& outer)
    : Network(std::move(program), nullptr, outer.shared_) {}

Network::~Network() = default;

Network::Network(std::shared_ptr<const Program> program, std::shared_ptr<SelectionDump> dump,
                 std::shared_ptr<Shared> shared)
    : program_(std::move(program)),
      dump_(std::move(dump)),
      shared_(shared ? std::move(shared) : std::make_shared<Shared>(program_->runtime())),
      stream_(shared_->stream),
      state_(*program_, stream_),
      pool_(stream_.runtime()),
      choices_(*program_),
      inputs_(program_->graph().inputs.size()) {
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const Port& port = program_->graph().inputs[i];
    input_of_[port.node] = i;
    if (port.preset) set_input(i, port.preset);
  }
  for (const Node* node : program_->nodes()) {
    if (node->as<Loop>() != nullptr) loops_[node->index] = std::make_unique<LoopRunner>(*node, *this);
    if (node->as<KeyPadding>() != nullptr) {
      padding_input_ = input_of_.at(node->inputs[0].node);
      inputs_[*padding_input_].only_padding = node->inputs[0]->users.size() == 1;
    }
    if (node->as<KvCache>() == nullptr) continue;
    if (node->inputs[1]) beams_input_ = input_of_.at(node->inputs[1].node);
    for (const Node* user : node->users) {
      const auto* attention = user->as<CachedAttention>();
      length_matters_ |=
          attention == nullptr || (user->inputs[CachedAttention::mask_input] && !attention->fixed.padding);
    }
  }
}

void Network::set_input(std::size_t input, const Tensor& tensor) {
  const Port& port = program_->graph().inputs[input];
  if (!tensor) fail("input '{}' was given a tensor that holds nothing", port.names[0]);
  if (tensor.get_element_type() != port.type) {
    fail("input '{}' must have type {}, not {}", port.names[0], to_string(port.type),
         to_string(tensor.get_element_type()));
  }
  port.node->as<Parameter>()->check_shape(port.names[0], tensor.get_shape());
  inputs_[input].tensor = tensor;
  inputs_[input].shape = tensor.get_shape();
  inputs_[input].on_device = false;
}

void Network::lend_input(std::size_t index, const ocl::Buffer& buffer, const Shape& shape) {
  const Port& port = program_->graph().inputs[index];
  Input& input = inputs_[index];
  input.shape = shape;
  input.buffer = buffer;
  input.lent = true;
  if (!program_->placement(*port.node).host) return;
  input.tensor = Tensor(port.type, shape);
  stream_.download(buffer, input.tensor);
}

std::vector<std::int64_t> Network::signature() const {
  const KvCaches& caches = state_.caches();
  std::vector<std::int64_t> key{first_position_.get_integer(0), length_matters_ ? caches.length() : 0,
                                beams_input_ ? 0 : caches.batch()};
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const Port& port = program_->graph().inputs[i];
    const Input& input = inputs_[i];
    if (!input.shape) fail("input '{}' was not given", port.names[0]);
    if (!input.only_padding)
      append_to_key(key, *input.shape, program_->placement(*port.node).host ? input.tensor : Tensor{});
  }
  for (std::size_t i = 0; i < program_->graph().variables.size(); ++i)
    append_to_key(key, state_.shape(i).value_or(Shape{dynamic}));
  return key;
}

void Network::upload_inputs() {
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const Node& node = *program_->graph().inputs[i].node;
    Input& input = inputs_[i];
    if (std::exchange(input.on_device, false) || input.lent || !program_->placement(node).device) continue;
    const Tensor tensor = converted(input.tensor, node.types[0]);
    if (!input.buffer || input.buffer.size() < tensor.get_byte_size()) {
      input.buffer = {};
      input.buffer = stream_.runtime().allocate(tensor.get_byte_size());
    }
    stream_.upload(tensor, input.buffer);
  }
}

void Network::prepare_caches(std::int64_t batch, std::int64_t tokens) {
  KvCaches& caches = state_.caches();
  const Tensor mask = padding_input_ ? inputs_[*padding_input_].tensor : Tensor{};
  const std::int64_t keys = caches.length() + tokens;
  if (mask && (mask.get_shape()[0] != batch || mask.get_shape()[1] < keys)) {
    fail("input '{}' must have shape [{},{}], for {} tokens in the KV cache and {} new ones, not {}",
         program_->graph().inputs[*padding_input_].names[0], batch, keys, caches.length(), tokens,
         to_string(mask.get_shape()));
  }
  caches.prepare(batch, tokens, beams_input_ ? inputs_[*beams_input_].tensor : Tensor{});
  if (mask) caches.set_padding(mask, tokens);
}

void Network::check_cancelled() const {
  if (shared_->cancelled) throw Cancelled("the inference was cancelled");
}

void Network::enqueue() {
  std::vector<std::int64_t> key = signature();
  try {
    check_cancelled();
    upload_inputs();
    if (recording_ && recording_->signature == key) {
      if (recording_->appended) prepare_caches(recording_->appended->first, recording_->appended->second);
      for (Recording::Step& step : recording_->steps()) run(step);
      ++counters_.replays;
    } else {
      record(std::move(key));
      ++counters_.recordings;
    }
    finish_inference();
  } catch (...) {
    recording_.reset();
    pool_.clear();
    state_.roll_back();
    throw;
  }
}

std::optional<Shape> Network::source_shape(const Node& node, Operands in) const {
  if (const auto input = input_of_.find(&node); input != input_of_.end()) return inputs_[input->second].shape;
  if (const auto* result = node.as<LoopResult>()) return loops_.at(node.inputs[0]->index)->result(*result).shape;
  if (const auto* read = node.as<ReadValue>()) {
    if (state_.shape(read->variable)) return state_.shape(read->variable);
    if (!in.empty()) return in[0].shape;
    Shape zeros = read->shape.value_or(Shape{0});
    std::ranges::replace(zeros, dynamic, 0);
    return zeros;
  }
  const auto* cache = node.as<KvCache>();
  if (cache == nullptr) return std::nullopt;
  const std::int64_t length = state_.caches().length();
  return Shape{in[1]        ? in[1].shape[0]
               : length > 0 ? state_.caches().batch()
                            : in[0].shape[0],
               cache->heads, length, cache->dim};
}

void Network::record(std::vector<std::int64_t> signature) {
  recording_.reset();
  pool_.end_round();
  recording_ = std::make_unique<Recording>(*program_, stream_, pool_);
  recording_->signature = std::move(signature);

  // Nothing runs until all shapes are known and all kernels are built, unless a shape depends on a result.
  std::vector<Recording::Step> planned;
  std::optional<Evaluation> evaluation;
  const auto source_value = [&](Value value) -> Tensor {
    if (value.node == program_->graph().first_position) return first_position_;
    if (const auto input = input_of_.find(value.node); input != input_of_.end())
      return converted(inputs_[input->second].tensor, value.type());
    if (program_->placement(*value.node).host_computable) return {};
    bind_and_run(planned, *evaluation);
    recording_->signature.reset();
    Tensor result(value.type(), evaluation->shape(*value.node));
    stream_.download(recording_->buffer(value), result);
    return result;
  };
  evaluation.emplace(
      program_->graph(),
      Evaluation::Sources{[this](const Node& node, Operands in) { return source_shape(node, in); }, source_value});

  for (const Node* node : program_->nodes()) {
    evaluation->infer(*node);
    if (!program_->placement(*node).device) continue;
    Recording::Step step{node, {}, evaluation->shape(*node), nullptr};
    if (program_->has_kernels(*node) && element_count(step.shape) > 0) {
      step.operands = evaluation->operands(*node);
      if (!node->primitive->is_view(step.operands, step.shape))
        step.choice = choices_.get(*node, step.operands, step.shape);
    }
    planned.push_back(std::move(step));
    if (node->as<Loop>() == nullptr) continue;
    bind_and_run(planned, *evaluation);
    recording_->signature.reset();
    loops_.at(node->index)->run(evaluation->operands(*node), *recording_);
  }
  bind_and_run(planned, *evaluation);

  const auto placed = [&](Node* node) {
    return Recording::Placed{&recording_->buffer(node->output()), evaluation->shape(*node)};
  };
  for (const Port& port : program_->graph().outputs) recording_->outputs.push_back(placed(port.node));
  for (Node* sink : program_->graph().sinks) {
    if (const auto* assign = sink->as<Assign>()) recording_->assignments.emplace_back(assign->variable, placed(sink));
  }
}

void Network::bind_and_run(std::vector<Recording::Step>& planned, Evaluation& evaluation) {
  std::vector<const selector::Launch*> launches;
  for (const Recording::Step& step : planned) {
    if (!step.choice) continue;
    for (const selector::Launch& launch : step.choice->plan.launches) launches.push_back(&launch);
  }
  stream_.runtime().build(launches);

  const std::size_t first = recording_->steps().size();
  for (Recording::Step& step : std::exchange(planned, {})) bind(std::move(step), evaluation);
  const auto steps = std::ranges::subrange(recording_->steps().begin() + static_cast<std::ptrdiff_t>(first),
                                           recording_->steps().end());
  for (const Recording::Step& step : steps) {
    if (step.node->as<CachedAttention>() == nullptr || recording_->appended) continue;
    recording_->appended = {step.shape[0], step.shape[1]};
    prepare_caches(step.shape[0], step.shape[1]);
  }
  for (Recording::Step& step : steps) run(step);
}

void Network::bind(Recording::Step step, Evaluation& evaluation) {
  const Node& node = *step.node;
  Recording& recording = *recording_;
  const auto* read = node.as<ReadValue>();
  if (step.choice) {
    recording.compute(std::move(step), state_.caches().extent());
  } else if (const ocl::Buffer& constant = program_->constant(node)) {
    recording.provide(node, constant);
  } else if (program_->placement(node).from_shapes) {
    recording.upload(node, evaluation.value(program_->nodes()[node.index]->output()));
  } else if (const auto input = input_of_.find(&node); input != input_of_.end()) {
    recording.provide(node, inputs_[input->second].buffer);
  } else if (const auto* cache = node.as<KvCache>()) {
    recording.provide(node, state_.caches().buffer(cache->variable));
  } else if (node.as<KeyPadding>() != nullptr) {
    recording.provide(node, state_.caches().padding());
  } else if (const auto* result = node.as<LoopResult>()) {
    recording.provide(node, *loops_.at(node.inputs[0]->index)->result(*result).buffer);
  } else if (read != nullptr && state_.shape(read->variable)) {
    recording.provide(node, state_.buffer(read->variable));
  } else if (read != nullptr && node.inputs.empty()) {
    recording.upload(node, Tensor(node.types[0], step.shape));
  } else if (element_count(step.shape) == 0) {
    recording.leave_empty(node);
  } else {
    recording.alias(node);
  }
}

void Network::run(Recording::Step& step) {
  check_cancelled();
  const Options& options = program_->options();
  step.events.resize(options.profiling ? step.launches.size() : 0);
  try {
    for (std::size_t i = 0; i < step.launches.size(); ++i)
      step.launches[i].enqueue(stream_.queue(), options.profiling ? &step.events[i] : nullptr);
  } catch (const Error&) {
    rethrow_for(*step.node);
  }
  if (program_->is_dumped(*step.node)) dump_tensors(step);
  if (observer_) observer_(step);
  for (const ocl::Buffer* buffer : step.poisoned) stream_.queue().fill(*buffer, 0xff);
}

void Network::dump_tensors(const Recording::Step& step) {
  const Node& node = *step.node;
  const auto folder =
      program_->options().dump_dir / "tensors" / std::to_string(counters_.recordings + counters_.replays);
  for (std::size_t port = 0; port < node.types.size(); ++port) {
    const Tensor tensor(node.types[port], step.shape);
    stream_.download(*step.outputs[port], tensor);
    write_npy(folder / (safe_file_name(node.name) + (port > 0 ? fmt::format(".{}.npy", port) : ".npy")), tensor);
  }
}

void Network::finish_inference() {
  for (const auto& [variable, value] : recording_->assignments) state_.assign(variable, *value.buffer, value.shape);
  if (dump_) {
    if (recording_->report.empty()) recording_->report = to_json(report());
    dump_->append(recording_->report);
  }
  // An output may be a variable's old value, which the commit moves away.
  for (Recording::Placed& output : recording_->outputs) output.held = *output.buffer;
  state_.commit();
  if (recording_->appended) state_.caches().advance(recording_->appended->second);
}

const std::deque<Recording::Step>& Network::steps() const {
  if (!recording_) fail("no inference has completed");
  return recording_->steps();
}

const Recording::Placed& Network::output(std::size_t output) const {
  steps();
  return recording_->outputs[output];
}

Tensor Network::read_output(std::size_t index) {
  const Port& port = program_->graph().outputs[index];
  const Tensor tensor(port.node->types[0], output(index).shape);
  stream_.download(output(index).held, tensor);
  return converted(tensor, port.type);
}

}  // namespace nibble::graph
