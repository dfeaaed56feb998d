#include "graph/exec/recording.hpp"

#include "graph/primitives/sources.hpp"

namespace nibble::graph {

Recording::Recording(const Program& program, ocl::Stream& stream, BufferPool& pool)
    : program_(program), stream_(stream), pool_(pool), slots_(program.nodes().size()) {}

Recording::~Recording() {
  for (Step& step : steps_) {
    for (ocl::Stream::Bound& launch : step.launches) stream_.recycle(std::move(launch));
  }
  for (Slot& slot : all_slots_) release(slot, nullptr);
}

Recording::Slot& Recording::take(std::size_t bytes) {
  const bool pooled = program_.options().buffer_reuse != BufferReuse::off;
  const ocl::Buffer& buffer = buffers_.emplace_back(pooled ? pool_.take(bytes) : stream_.runtime().allocate(bytes));
  return all_slots_.emplace_back(Slot{&buffer, 0, pooled});
}

void Recording::attach(const Node& node, Slot& slot) {
  const Placement& placement = program_.placement(node);
  // Results, assignments and what the host reads back have a reader that comes only after the last node.
  const bool outlasts =
      node.users.empty() || node.as<Assign>() != nullptr || (placement.host && !placement.host_computable);
  slot.readers += placement.device_readers[slots_[node.index].size()] + (outlasts ? 1 : 0);
  slots_[node.index].push_back(&slot);
}

void Recording::release(Slot& slot, Step* after) {
  if (!std::exchange(slot.pooled, false)) return;
  pool_.give_back(*slot.buffer);
  if (after != nullptr && program_.options().buffer_reuse == BufferReuse::poison)
    after->poisoned.push_back(slot.buffer);
}

void Recording::release_inputs(const Node& node, Step* after) {
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (!node.inputs[i] || node.primitive->use_of(i) != Primitive::Use::data) continue;
    Slot& slot = *slots_[node.inputs[i]->index][node.inputs[i].port];
    if (--slot.readers == 0) release(slot, after);
  }
}

void Recording::provide(const Node& node, const ocl::Buffer& buffer) {
  attach(node, all_slots_.emplace_back(Slot{&buffer}));
  if (program_.placement(node).runs_on_device()) release_inputs(node, nullptr);
}

// It is not from the pool, since a replay does not upload it again.
void Recording::upload(const Node& node, const Tensor& value) {
  provide(node, buffers_.emplace_back(stream_.upload(value)));
}

void Recording::alias(const Node& node) {
  attach(node, *slots_[node.inputs[0]->index][node.inputs[0].port]);
  release_inputs(node, nullptr);
}

void Recording::leave_empty(const Node& node) {
  for (std::size_t port = 0; port < node.types.size(); ++port) attach(node, take(0));
  release_inputs(node, nullptr);
}

Recording::Step& Recording::compute(Step given, const ocl::CacheExtent& extent) {
  Step& step = steps_.emplace_back(std::move(given));
  const Node& node = *step.node;
  const bool stacked = step.choice->selection.stacked;
  const std::vector<const Node*> alone{&node};
  const std::vector<const Node*>& served = stacked ? program_.stack_of(node)->nodes : alone;
  if (&node != served.back()) {
    static const ocl::Buffer nowhere;
    attach(node, all_slots_.emplace_back(Slot{&nowhere}));
    return step;
  }
  ocl::Bindings bindings{{}, {}, {}, &extent};
  for (const Node* each : served) {
    for (std::size_t i = 0; i < each->inputs.size(); ++i) {
      const bool on_device = each->inputs[i] && each->primitive->use_of(i) == Primitive::Use::data;
      bindings.inputs.push_back(on_device ? &buffer(each->inputs[i]) : nullptr);
    }
  }
  std::vector<Slot*> taken;
  try {
    for (const DataType type : node.types) {
      attach(node, *taken.emplace_back(&take(byte_size(type, step.shape))));
      bindings.outputs.push_back(taken.back()->buffer);
    }
    // The clocks, which nothing may overwrite before a profile is read.
    if (stacked)
      bindings.outputs.push_back(&buffers_.emplace_back(stream_.runtime().allocate(4 * (served.size() + 1))));
    for (const std::int64_t bytes : step.choice->plan.scratch_bytes) {
      bindings.scratch.push_back(taken.emplace_back(&take(static_cast<std::size_t>(bytes)))->buffer);
    }
    for (const selector::Launch& launch : step.choice->plan.launches)
      step.launches.push_back(stream_.bind(launch, bindings));
  } catch (const Error&) {
    rethrow_for(node);
  }
  step.outputs = bindings.outputs;
  for (Slot* slot : taken) {
    if (slot->readers == 0) release(*slot, &step);
  }
  for (const Node* each : served) release_inputs(*each, &step);
  return step;
}

}  // namespace nibble::graph
