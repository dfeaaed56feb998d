#pragma once

#include <deque>

#include "graph/exec/command.hpp"
#include "graph/exec/large_copies.hpp"

namespace nibble::graph {

/// What a network has on the device of one part of its model. Its loops' bodies share it.
struct Lane {
  Lane(std::shared_ptr<const ocl::Runtime> runtime, const std::optional<ocl::Queue>& queue)
      : stream(std::move(runtime), queue) {}

  ocl::Stream stream;
  Launcher launcher{stream};
  LargeCopies copies{stream};
};

/// By Node::part.
using Lanes = std::deque<Lane>;

}  // namespace nibble::graph
