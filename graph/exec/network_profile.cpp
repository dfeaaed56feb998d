// What a Network tells of its last inference.
#include <algorithm>

#include "graph/exec/loop_runner.hpp"
#include "graph/exec/network.hpp"
#include "graph/primitives/attention.hpp"

namespace nibble::graph {
namespace {

/// Divides the time of the last of these entries among them all, as the clocks of the kernel that served them do.
void share_time(std::vector<ProfilingInfo>& entries, const std::vector<std::size_t>& served,
                const std::uint32_t* clocks) {
  const double start = entries[served.back()].start_us;
  const double tick = entries[served.back()].duration_us / std::max(1U, clocks[served.size()] - clocks[0]);
  for (std::size_t i = 0; i < served.size(); ++i) {
    entries[served[i]].start_us = start + tick * (clocks[i] - clocks[0]);
    entries[served[i]].duration_us = tick * (clocks[i + 1] - clocks[i]);
  }
}

}  // namespace

std::vector<const Recording::Step*> Network::steps_with_loops() const {
  std::vector<const Recording::Step*> all;
  auto loop = loops_.begin();
  const auto add_loops_before = [&](std::size_t index) {
    for (; loop != loops_.end() && loop->first < index; ++loop) {
      if (const Network* body = loop->second->last_turn())
        std::ranges::copy(body->steps_with_loops(), back_inserter(all));
    }
  };
  for (const Recording::Step& step : steps()) {
    add_loops_before(step.node->index);
    all.push_back(&step);
  }
  add_loops_before(program_->nodes().size());
  return all;
}

std::vector<NodeReport> Network::report() const {
  std::vector<NodeReport> nodes;
  for (const Recording::Step* step : steps_with_loops())
    nodes.push_back(report_node(*step->node, step->shape, step->choice->selection, &step->choice->plan));
  return nodes;
}

std::vector<ProfilingInfo> Network::profile() {
  stream_.finish();
  std::vector<ProfilingInfo> entries;
  std::optional<std::uint64_t> origin;
  std::vector<std::size_t> stacked;
  for (const Recording::Step* listed : steps_with_loops()) {
    const Recording::Step& step = *listed;
    std::vector<Operand> operands = step.operands;
    if (step.node->as<CachedAttention>() != nullptr)
      operands[CachedAttention::k_cache_input].shape[2] = state_.caches().extent().length;
    ProfilingInfo& entry = entries.emplace_back(ProfilingInfo{
        step.node->name, std::string(step.node->primitive->name()), std::string(step.choice->selection.winner().kernel),
        step.node->primitive->traffic(operands, step.shape), std::ssize(step.launches)});
    if (step.choice->selection.stacked) stacked.push_back(entries.size() - 1);
    if (step.events.empty()) continue;
    origin = origin.value_or(step.events[0].start_time());
    entry.start_us = static_cast<double>(step.events[0].start_time() - *origin) / 1e3;
    for (const ocl::Event& event : step.events)
      entry.duration_us += static_cast<double>(event.end_time() - event.start_time()) / 1e3;
    if (!step.choice->selection.stacked) continue;
    const Tensor clocks(DataType::u32, {std::ssize(stacked) + 1});
    stream_.download(*step.outputs[1], clocks);
    share_time(entries, std::exchange(stacked, {}), clocks.data<std::uint32_t>());
  }
  return entries;
}

}  // namespace nibble::graph
