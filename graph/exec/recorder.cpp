#include "graph/exec/recorder.hpp"

#include "graph/exec/fallback.hpp"
#include "graph/exec/observers.hpp"
#include "graph/exec/region_offer.hpp"

namespace nibble::graph {

using Source = Needs::Source;

Recorder::Recorder(const Program& program, Host& host, Choices& choices, BufferPools& pools, Recording& recording)
    : program_(program),
      host_(host),
      choices_(choices),
      recording_(recording),
      binder_(program, pools, recording),
      evaluation_(program.graph(), {[&host](const Node& node, Operands in) { return host.held_shape(node, in); },
                                    [this](Value value) { return source_value(value); }}) {}

Tensor Recorder::source_value(Value value) {
  if (value->primitive->needs().source == Source::input) return host_.input_value(*value.node);
  if (program_.placement(*value.node).host_computable) return {};
  bind_and_run();
  Tensor result(value.type(), evaluation_.shape(*value.node));
  recording_.lanes[value->part].stream.download(binder_.buffer(value), result);
  return result;
}

void Recorder::record() {
  for (const Node* node : program_.nodes()) {
    evaluation_.infer(*node);
    if (!program_.placement(*node).device) continue;
    const bool is_loop = node->primitive->needs().source == Source::loop;
    Task task{node, {}, evaluation_.shape(*node), nullptr};
    if (is_loop) task.operands = evaluation_.operands(*node);
    if (program_.has_kernels(*node) && element_count(task.shape) > 0) {
      task.operands = evaluation_.operands(*node);
      if (!node->primitive->is_view(task.operands, task.shape))
        task.choice = choices_.get(*node, task.operands, task.shape);
    }
    planned_.push_back(std::move(task));
    // Only its turns show the shapes of its results.
    if (is_loop) bind_and_run();
  }
  bind_and_run();

  const auto placed = [&](Node* node) { return Placed{&binder_.buffer(node->output()), evaluation_.shape(*node)}; };
  for (const Port& port : program_.graph().outputs) recording_.outputs.push_back(placed(port.node));
  for (Node* sink : program_.graph().sinks) {
    const Needs needs = sink->primitive->needs();
    if (needs.assigns) recording_.assignments.emplace_back(needs.index, placed(sink));
  }
}

void Recorder::bind_and_run() {
  std::vector<Task*> tasks;
  for (Task& task : planned_) tasks.push_back(&task);
  offer_regions(program_, tasks);
  NodeChoices unbuilt;
  for (const Task& task : planned_) {
    if (task.choice && !task.choice->built) unbuilt.emplace_back(task.node, task.choice);
  }
  build_choices(unbuilt, program_, program_.runtimes());
  dump_sources(program_.runtime()->options().dump_dir, std::vector<const Task*>(tasks.begin(), tasks.end()));

  const std::size_t first = recording_.tasks.size();
  {
    const auto lock = host_.lock_pages();
    for (Task& task : std::exchange(planned_, {})) bind(std::move(task));
  }
  host_.run(recording_, first);
}

void Recorder::bind(Task task) {
  const Node& node = *task.node;
  const Source source = node.primitive->needs().source;
  const bool crosses =
      source == Source::other_part && program_.placement(node).runs_on_device() && element_count(task.shape) > 0;
  if (task.choice || source == Source::loop || crosses) {
    binder_.compute(std::move(task));
  } else if (const ocl::Buffer* held = host_.held_buffer(node)) {
    binder_.provide(node, *held);
  } else if (program_.placement(node).from_shapes) {
    binder_.upload(node, evaluation_.value(program_.nodes()[node.index]->output()));
  } else if (source == Source::variable && node.inputs.empty()) {
    binder_.upload(node, Tensor(node.types[0], task.shape));
  } else if (element_count(task.shape) == 0) {
    binder_.leave_empty(node);
  } else {
    binder_.alias(node);
  }
}

}  // namespace nibble::graph
