#pragma once

#include <deque>
#include <functional>
#include <map>

#include "graph/ocl/stream.hpp"

namespace nibble::graph {

/// Buffers for a request's intermediate results. The queue is in order, so one that is given back can be taken again at
/// once, while the commands that use it are still to run.
class BufferPool {
 public:
  /// When the device is out of memory, `shed` is to drop what else holds buffers that are not in use.
  BufferPool(const ocl::Runtime& runtime, std::function<void()> shed) : runtime_(runtime), shed_(std::move(shed)) {}

  ocl::Buffer take(std::size_t bytes);
  void give_back(ocl::Buffer buffer);

  /// Lets go of the buffers that no recording holds and the last few rounds did not use, so that memory follows the
  /// sizes of late.
  void end_round();
  void clear() { free_.clear(); }

 private:
  struct Entry {
    ocl::Buffer buffer;
    std::int64_t round;
  };

  const ocl::Runtime& runtime_;
  std::function<void()> shed_;
  std::multimap<std::size_t, Entry> free_;
  std::int64_t round_ = 0;
};

/// By Node::part.
using BufferPools = std::deque<BufferPool>;

}  // namespace nibble::graph
