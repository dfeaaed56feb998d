#include "graph/exec/network.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "graph/exec/loop_runner.hpp"
#include "graph/exec/observers.hpp"

namespace nibble::graph {
namespace {

using Source = Needs::Source;

/// Of the device's memory, for the recordings beside the latest.
constexpr std::int64_t recordings_share = 32;

std::size_t recordings_bytes(const Program& program) {
  std::int64_t least = program.device().global_memory;
  for (std::size_t part = 1; part < program.parts(); ++part)
    least = std::min(least, program.device(part).global_memory);
  return static_cast<std::size_t>(least / recordings_share);
}

}  // namespace

Network::Shared::Shared(const ocl::Runtimes& runtimes, const KvPool* pages) {
  for (const auto& runtime : runtimes)
    lanes.emplace_back(runtime, pages != nullptr ? std::optional(pages->queue(lanes.size())) : std::nullopt);
}

Network::Network(std::shared_ptr<const Program> program, std::shared_ptr<KvPool> pages,
                 std::shared_ptr<SelectionDump> dump)
    : Network(std::move(program), std::move(pages), std::move(dump), nullptr) {}

Network::Network(std::shared_ptr<const Program> program, Network& outer)
    : Network(std::move(program), nullptr, nullptr, outer.shared_) {}

Network::~Network() = default;

Network::Network(std::shared_ptr<const Program> program, std::shared_ptr<KvPool> pages,
                 std::shared_ptr<SelectionDump> dump, std::shared_ptr<Shared> shared)
    : program_(std::move(program)),
      pages_(std::move(pages)),
      dump_(std::move(dump)),
      shared_(shared ? std::move(shared) : std::make_shared<Shared>(program_->runtimes(), pages_.get())),
      inputs_(*program_, stream(program_->first_part())),
      state_(program_->graph().variables, shared_->lanes),
      steps_(program_->parts()),
      choices_(*program_),
      recordings_(recordings_bytes(*program_)) {
  for (const auto& runtime : program_->runtimes()) pools_.emplace_back(*runtime, [this] { recordings_.clear(); });
  for (const Node* node : program_->nodes()) {
    if (node->primitive->needs().source == Source::loop)
      loops_[node->index] = std::make_unique<LoopRunner>(*node, *this);
  }
}

Signature Network::signature() const {
  const KvLayout& kv = program_->kv();
  Signature key{kv.length_matters ? context_.length : 0, kv.beams_input ? 0 : context_.batch};
  inputs_.append_to(key);
  for (std::size_t i = 0; i < program_->graph().variables.size(); ++i)
    append_to_key(key, state_.shape(i).value_or(Shape{dynamic}));
  return key;
}

void Network::enqueue(KvContext context) {
  context_ = std::move(context);
  crossings_.begin(context_.late_input, context_.overlaps);
  Signature key = signature();
  last_ = nullptr;
  try {
    if (shared_->cancelled) throw Cancelled("the inference was cancelled");
    inputs_.upload(shared_->lanes[program_->first_part()].copies);
    if (context_.overlaps) defer_host_work(true);
    if (!program_->can_replay()) recordings_.clear();
    Recording* recording = recordings_.find(key);
    const bool replays = recording != nullptr;
    if (replays) run(*recording, 0);
    last_ = replays ? recording : &record(std::move(key));
    ++(replays ? counters_.replays : counters_.recordings);
    finish_inference();
    if (context_.overlaps) defer_host_work(false);
  } catch (...) {
    if (context_.overlaps) defer_host_work(false);
    last_ = nullptr;
    // What a failed recording took may be all that the device has.
    for (BufferPool& pool : pools_) pool.clear();
    state_.roll_back();
    throw;
  }
}

void Network::defer_host_work(bool defer) {
  for (std::size_t part = 1; part < program_->parts(); ++part) stream(part).queue().defers_host_work = defer;
}

void Network::finish() {
  for (Lane& lane : shared_->lanes) lane.stream.finish();
}

Recording& Network::record(Signature signature) {
  recordings_.make_room();
  for (BufferPool& pool : pools_) pool.end_round();
  auto recording = std::make_unique<Recording>(shared_->lanes);
  recording->signature = std::move(signature);
  Recorder(*program_, *this, choices_, pools_, *recording).record();
  return recordings_.add(std::move(recording));
}

std::optional<Shape> Network::held_shape(const Node& node, Operands in) const {
  const Needs needs = node.primitive->needs();
  switch (needs.source) {
    case Source::input: return inputs_.shape(program_->input_of(node));
    case Source::loop_variable:
    case Source::loop_stack: return loops_.at(node.inputs[0]->index)->result(needs).shape;
    case Source::variable: {
      if (state_.shape(needs.index)) return state_.shape(needs.index);
      if (!in.empty()) return in[0].shape;
      Shape zeros = node.primitive->output_shape(in).value_or(Shape{0});
      std::ranges::replace(zeros, dynamic, 0);
      return zeros;
    }
    case Source::kv_cache: {
      Shape shape = *node.shape;
      shape[0] = in[1] ? in[1].shape[0] : context_.batch > 0 ? context_.batch : in[0].shape[0];
      if (shape[2] == dynamic) shape[2] = context_.length;
      return shape;
    }
    default: return std::nullopt;
  }
}

const ocl::Buffer* Network::held_buffer(const Node& node) const {
  const Needs needs = node.primitive->needs();
  switch (needs.source) {
    case Source::input: return &inputs_.buffer(program_->input_of(node));
    case Source::constant: return &program_->constant(node);
    case Source::loop_variable:
    case Source::loop_stack: return loops_.at(node.inputs[0]->index)->result(needs).buffer;
    case Source::variable: return state_.shape(needs.index) ? &state_.buffer(needs.index) : nullptr;
    case Source::kv_cache: return &pages_->buffer(needs.index);
    case Source::kv_step: return &steps_[node.part];
    default: return nullptr;
  }
}

Tensor Network::input_value(const Node& node) const {
  return converted(inputs_.tensor(program_->input_of(node)), node.types[0]);
}

std::unique_lock<std::mutex> Network::lock_pages() const {
  return pages_ ? pages_->lock() : std::unique_lock<std::mutex>();
}

void Network::run(Recording& recording, std::size_t first) {
  const std::ranges::subrange tasks(recording.tasks.begin() + static_cast<std::ptrdiff_t>(first),
                                    recording.tasks.end());
  for (auto task = tasks.begin(); task != tasks.end() && !recording.appended; ++task) {
    if (task->node->primitive->needs().appends) recording.appended = {task->shape[0], task->shape[1]};
  }
  if (recording.appended && context_.prepare)
    std::exchange(context_.prepare, {})(recording.appended->first, recording.appended->second);
  const bool is_cut = program_->parts() > 1;
  for (auto task = tasks.begin(); task != tasks.end() && is_cut; ++task) {
    if (is_transfer(*task)) crossings_.announce(*task);
  }
  for (Task& task : tasks) {
    if (is_cut) crossings_.send_made(task);
    run(task);
  }
  crossings_.take_in();
}

void Network::run(Task& task) {
  if (shared_->cancelled) throw Cancelled("the inference was cancelled");
  ocl::Stream& own = stream(task.node->part);
  if (task.choice) {
    const bool profiling = program_->options().profiling;
    task.events.resize(profiling ? task.commands.size() : 0);
    try {
      const auto lock = task.uses_pages ? lock_pages() : std::unique_lock<std::mutex>();
      for (std::size_t i = 0; i < task.commands.size(); ++i) {
        crossings_.make_way_for(task.commands[i]);
        task.commands[i].enqueue(own.queue(), profiling ? &task.events[i] : nullptr);
      }
    } catch (const Error&) {
      rethrow_for(*task.node);
    }
    dump_tensors(*program_, own, task, counters_.recordings + counters_.replays);
    if (observer_) observer_(task);
  } else if (is_transfer(task)) {
    crossings_.receive(task);
  } else {
    crossings_.take_in();
    loops_.at(task.node->index)->run(task);
  }
  for (const auto& [buffer, part] : task.poisoned) {
    crossings_.make_way_for(*buffer);
    stream(part).queue().fill(*buffer, 0xff);
  }
}

void Network::finish_inference() {
  for (const auto& [variable, value] : last_->assignments) state_.assign(variable, *value.buffer, value.shape);
  if (dump_) {
    if (last_->report.empty()) last_->report = to_json(report());
    dump_->append(last_->report);
  }
  // An output may be a variable's old value, which the commit moves away.
  for (Placed& output : last_->outputs) output.held = *output.buffer;
  state_.commit();
}

const Recording& Network::last() const {
  if (last_ == nullptr) fail("no inference has completed");
  return *last_;
}

Tensor Network::read_output(std::size_t index) {
  const Port& port = program_->graph().outputs[index];
  LargeCopies& copies = shared_->lanes[port.node->part].copies;
  const Tensor tensor = copies.output_tensor(index, port.node->types[0], output(index).shape);
  copies.download(output(index).held, tensor);
  return converted(tensor, port.type);
}

std::vector<const Task*> Network::kernel_tasks() const {
  std::vector<const Task*> all;
  for (const Task& task : last().tasks) {
    if (is_transfer(task)) continue;
    if (task.choice) {
      all.push_back(&task);
    } else if (const Network* body = loops_.at(task.node->index)->last_turn()) {
      std::ranges::copy(body->kernel_tasks(), back_inserter(all));
    }
  }
  return all;
}

std::vector<NodeReport> Network::report() const { return report_tasks(kernel_tasks()); }

std::vector<ProfilingInfo> Network::profile() {
  std::vector<ProfilingInfo> all;
  for (std::size_t part = 0; part < program_->parts(); ++part) {
    std::vector<const Task*> tasks = kernel_tasks();
    std::erase_if(tasks, [&](const Task* task) { return task->node->part != part; });
    // Devices have clocks of their own, so each part starts where the one before ends.
    const double start = all.empty() ? 0 : all.back().start_us + all.back().duration_us;
    for (ProfilingInfo& entry : profile_tasks(tasks, stream(part), context_.cached_tokens))
      all.emplace_back(std::move(entry)).start_us += start;
  }
  return all;
}

}  // namespace nibble::graph
