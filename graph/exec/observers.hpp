#pragma once

#include "graph/exec/recording.hpp"
#include "graph/exec/report.hpp"

/// Looking at an inference: dumps, selection reports and profiles. None of it changes a result.
namespace nibble::graph {

/// Writes the task's outputs as .npy files for that inference, if the options ask for them. It waits for them.
void dump_tensors(const Program& program, ocl::Stream& stream, const Task& task, std::int64_t inference);

/// Writes the sources of the tasks' kernels, each with the names of the nodes that use it, unless `folder` is empty.
void dump_sources(const std::filesystem::path& folder, std::span<const Task* const> tasks);

std::vector<NodeReport> report_tasks(std::span<const Task* const> tasks);
/// Gives all nodes of a layer stack the sources of the last, which has its launches. There is a report for each task.
void share_stack_sources(std::span<const Task* const> tasks, std::span<NodeReport> reports);

/// The bytes that it must read and write, with `cached_tokens` in the KV cache for each entry of the batch.
std::int64_t traffic(const Task& task, std::int64_t cached_tokens);

/// Waits for the tasks, whose attention has read `cached_tokens` tokens of each entry of the batch from the KV cache.
std::vector<ProfilingInfo> profile_tasks(std::span<const Task* const> tasks, ocl::Stream& stream,
                                         std::int64_t cached_tokens);

}  // namespace nibble::graph
