#pragma once

#include "graph/exec/recording.hpp"
#include "kernel_selector/decoder/decoder.hpp"

namespace nibble::graph {

/// A region as the selector sees it, from its nodes' tasks with their own choices.
selector::Decoder describe_region(std::span<const Task* const> tasks);

/// Adds the kernel for whole regions to the candidates of each region whose nodes are all among the tasks. Where it
/// wins they get new choices, of which the last has its plan. `is_planned` tells whether a task's shapes are known.
void offer_regions(const Program& program, std::span<Task* const> tasks,
                   const std::function<bool(const Task&)>& is_planned = {});

}  // namespace nibble::graph
