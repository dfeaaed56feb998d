#include "graph/exec/binder.hpp"

namespace nibble::graph {

Binder::Binder(const Program& program, BufferPools& pools, Recording& recording)
    : program_(program), pools_(pools), recording_(recording), slots_(program.nodes().size()) {}

Binder::~Binder() {
  for (Slot& slot : all_slots_) release(slot, nullptr);
}

Binder::Slot& Binder::take(const Node& node, std::size_t bytes) {
  const bool pooled = program_.options().buffer_reuse != BufferReuse::off;
  const ocl::Buffer& buffer = recording_.buffers.emplace_back(pooled ? pools_[node.part].take(bytes)
                                                                     : lane_of(node).stream.runtime().allocate(bytes));
  return all_slots_.emplace_back(Slot{&buffer, 0, pooled, node.part});
}

void Binder::attach(const Node& node, Slot& slot) {
  const Placement& placement = program_.placement(node);
  // Results, assignments and what the host reads back have a reader that comes only after the last node.
  const bool outlasts = node.users.empty() || node.primitive->needs().assigns || placement.is_read_back();
  slot.readers += placement.device_readers[slots_[node.index].size()] + (outlasts ? 1 : 0);
  slots_[node.index].push_back(&slot);
}

void Binder::release(Slot& slot, Task* after) {
  if (!std::exchange(slot.pooled, false)) return;
  pools_[slot.part].give_back(*slot.buffer);
  if (after != nullptr && program_.options().buffer_reuse == BufferReuse::poison)
    after->poisoned.emplace_back(slot.buffer, slot.part);
}

void Binder::release_inputs(const Node& node, Task* after) {
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (!node.inputs[i] || node.primitive->use_of(i) != Primitive::Use::data) continue;
    Slot& slot = *slots_[node.inputs[i]->index][node.inputs[i].port];
    if (--slot.readers == 0) release(slot, after);
  }
}

void Binder::provide(const Node& node, const ocl::Buffer& buffer) {
  attach(node, all_slots_.emplace_back(Slot{&buffer}));
  if (program_.placement(node).runs_on_device()) release_inputs(node, nullptr);
}

// It is not from the pool, since a replay does not upload it again.
void Binder::upload(const Node& node, const Tensor& value) {
  provide(node, recording_.buffers.emplace_back(lane_of(node).stream.upload(value)));
}

void Binder::alias(const Node& node) {
  attach(node, *slots_[node.inputs[0]->index][node.inputs[0].port]);
  release_inputs(node, nullptr);
}

void Binder::leave_empty(const Node& node) {
  for (std::size_t port = 0; port < node.types.size(); ++port) attach(node, take(node, 0));
  release_inputs(node, nullptr);
}

void Binder::add_inputs(Task& task, const Node& node) const {
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    const bool on_device = node.inputs[i] && node.primitive->use_of(i) == Primitive::Use::data;
    task.inputs.push_back(on_device ? &buffer(node.inputs[i]) : nullptr);
  }
  task.uses_pages |= node.primitive->needs().appends;
}

void Binder::compute(Task given) {
  Task& task = recording_.tasks.emplace_back(std::move(given));
  const Node& node = *task.node;
  const bool stacked = task.choice && task.choice->selection.stacked;
  const std::vector<const Node*> alone{&node};
  const std::vector<const Node*>& served = stacked ? program_.region_of(node)->nodes : alone;
  if (&node != served.back()) {
    static const ocl::Buffer nowhere;
    for (std::size_t port = 0; port < node.types.size(); ++port) attach(node, all_slots_.emplace_back(Slot{&nowhere}));
    return;
  }
  for (const Node* each : served) add_inputs(task, *each);
  std::vector<Slot*> taken;
  try {
    for (const DataType type : node.types) {
      attach(node, *taken.emplace_back(&take(node, byte_size(type, task.shape))));
      task.outputs.push_back(taken.back()->buffer);
    }
    // The trace, which nothing may overwrite before a profile is read.
    if (stacked)
      task.outputs.push_back(&recording_.buffers.emplace_back(
          lane_of(node).stream.runtime().allocate(static_cast<std::size_t>(task.choice->trace_bytes))));
    if (task.choice) {
      ocl::Bindings bindings{task.inputs, task.outputs};
      for (const std::int64_t bytes : task.choice->plan.scratch_bytes)
        bindings.scratch.push_back(taken.emplace_back(&take(node, static_cast<std::size_t>(bytes)))->buffer);
      for (const selector::Item& item : task.choice->plan.items)
        task.commands.push_back(lane_of(node).launcher.bind(item, bindings));
    }
  } catch (const Error&) {
    rethrow_for(node);
  }
  for (Slot* slot : taken) {
    if (slot->readers == 0) release(*slot, &task);
  }
  for (const Node* each : served) release_inputs(*each, &task);
}

}  // namespace nibble::graph
