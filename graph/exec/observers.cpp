#include "graph/exec/observers.hpp"

#include <algorithm>

#include "base/files.hpp"
#include "base/npy.hpp"
#include "graph/ocl/kernel_dump.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::graph {
namespace {

/// Divides the time of the last of these entries among them all, as the clocks of the kernel that served them do.
void share_time(std::vector<ProfilingInfo>& entries, const std::vector<std::size_t>& served,
                const std::uint32_t* clocks) {
  const double start = entries[served.back()].start_us;
  const double tick = entries[served.back()].duration_us / std::max(1U, clocks[served.size()] - clocks[0]);
  // Each work-group reads the clock as it finishes a node, so the last one's readings never fall, unless the clock
  // wraps.
  for (std::size_t i = 0; i < served.size(); ++i) {
    entries[served[i]].start_us = start + tick * (clocks[i] - clocks[0]);
    entries[served[i]].duration_us = tick * std::max(0, static_cast<std::int32_t>(clocks[i + 1] - clocks[i]));
  }
}

}  // namespace

std::int64_t traffic(const Task& task, std::int64_t cached_tokens) {
  std::vector<Operand> operands = task.operands;
  // A recording keeps the length that the KV cache had when it was made.
  for (Operand& operand : operands) {
    if (dynamic_cast<const KvCache*>(operand.producer) != nullptr) operand.shape[2] = cached_tokens;
  }
  return task.node->primitive->traffic(operands, task.shape);
}

void dump_sources(const std::filesystem::path& folder, std::span<const Task* const> tasks) {
  if (folder.empty()) return;
  std::map<std::string, std::pair<selector::Launch, std::vector<std::string>>> sources;
  std::vector<std::string> stacked;
  for (const Task* task : tasks) {
    if (!task->choice) continue;
    std::vector<std::string> own;
    std::vector<std::string>& served = task->choice->selection.stacked ? stacked : own;
    served.push_back(task->node->name);
    for (const selector::Launch& launch : task->choice->plan.launches()) {
      auto& users =
          sources.try_emplace(ocl::dump_name(launch), launch, std::vector<std::string>{}).first->second.second;
      users.insert(users.end(), served.begin(), served.end());
    }
    if (!task->choice->plan.items.empty()) served.clear();
  }
  for (const auto& [name, source] : sources) ocl::dump_kernel(folder, source.first, std::nullopt, source.second);
}

void share_stack_sources(std::span<const Task* const> tasks, std::span<NodeReport> reports) {
  const NodeReport* last = nullptr;
  for (std::size_t i = tasks.size(); i-- > 0;) {
    if (!tasks[i]->choice->selection.stacked) continue;
    if (reports[i].launches > 0) last = &reports[i];
    if (reports[i].launches == 0 && last != nullptr) reports[i].sources = last->sources;
  }
}

void dump_tensors(const Program& program, ocl::Stream& stream, const Task& task, std::int64_t inference) {
  const Node& node = *task.node;
  if (!program.is_dumped(node)) return;
  const auto folder = program.options().dump_dir / "tensors" / std::to_string(inference);
  for (std::size_t port = 0; port < node.types.size(); ++port) {
    const Tensor tensor(node.types[port], task.shape);
    stream.download(*task.outputs[port], tensor);
    write_npy(folder / (safe_file_name(node.name) + (port > 0 ? fmt::format(".{}.npy", port) : ".npy")), tensor);
  }
}

std::vector<NodeReport> report_tasks(std::span<const Task* const> tasks) {
  std::vector<NodeReport> nodes;
  for (const Task* task : tasks)
    nodes.push_back(report_node(*task->node, task->shape, task->choice->selection, &task->choice->plan));
  share_stack_sources(tasks, nodes);
  return nodes;
}

std::vector<ProfilingInfo> profile_tasks(std::span<const Task* const> tasks, ocl::Stream& stream,
                                         std::int64_t cached_tokens) {
  stream.finish();
  std::vector<ProfilingInfo> entries;
  std::optional<std::uint64_t> origin;
  std::vector<std::size_t> stacked;
  for (const Task* task : tasks) {
    const selector::Selection& selection = task->choice->selection;
    ProfilingInfo& entry = entries.emplace_back(ProfilingInfo{
        task->node->name, std::string(task->node->primitive->name()), std::string(selection.winner().kernel),
        traffic(*task, cached_tokens), std::ssize(task->commands)});
    if (selection.stacked) stacked.push_back(entries.size() - 1);
    if (task->events.empty()) continue;
    origin = origin.value_or(task->events[0].start_time());
    entry.start_us = static_cast<double>(task->events[0].start_time() - *origin) / 1e3;
    for (const ocl::Event& event : task->events)
      entry.duration_us += static_cast<double>(event.end_time() - event.start_time()) / 1e3;
    if (!selection.stacked) continue;
    const Tensor clocks(DataType::u32, {std::ssize(stacked) + 1});
    stream.download(*task->outputs[1], clocks);
    share_time(entries, std::exchange(stacked, {}), clocks.data<std::uint32_t>());
  }
  return entries;
}

}  // namespace nibble::graph
