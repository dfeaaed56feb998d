#pragma once

#include "graph/exec/recording.hpp"
#include "graph/exec/report.hpp"

/// Looking at an inference: dumps, selection reports and profiles. None of it changes a result.
namespace nibble::graph {

/// Writes the task's outputs as .npy files for that inference, if the options ask for them. It waits for them.
void dump_tensors(const Program& program, ocl::Stream& stream, const Task& task, std::int64_t inference);

std::vector<NodeReport> report_tasks(std::span<const Task* const> tasks);

/// Waits for the tasks, whose attention has read `cached_tokens` tokens of each entry of the batch from the KV cache.
std::vector<ProfilingInfo> profile_tasks(std::span<const Task* const> tasks, ocl::Stream& stream,
                                         std::int64_t cached_tokens);

}  // namespace nibble::graph
