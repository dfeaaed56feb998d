#pragma once

#include "graph/exec/buffer_pool.hpp"
#include "graph/exec/recording.hpp"

namespace nibble::graph {

/// Gives each node of a new recording its buffers. Nodes come in the program's order, and a buffer goes back to the
/// pool after its last reader.
class Binder {
 public:
  Binder(const Program& program, BufferPools& pools, Recording& recording);
  /// Gives back the rest. The outputs stay valid until another inference runs.
  ~Binder();
  Binder(const Binder&) = delete;
  Binder& operator=(const Binder&) = delete;

  /// The ways in which a node gets its buffers.
  void provide(const Node& node, const ocl::Buffer& buffer);
  void upload(const Node& node, const Tensor& value);
  void alias(const Node& node);
  void leave_empty(const Node& node);
  /// Adds the task to the recording, with a command for each item of its plan.
  void compute(Task task);

  const ocl::Buffer& buffer(Value value) const { return *slots_[value->index][value.port]->buffer; }

 private:
  struct Slot {
    const ocl::Buffer* buffer;
    /// The nodes still to come that read it.
    std::size_t readers = 0;
    bool pooled = false;
    std::size_t part = 0;
  };

  Slot& take(const Node& node, std::size_t bytes);
  Lane& lane_of(const Node& node) const { return recording_.lanes[node.part]; }
  void attach(const Node& node, Slot& slot);
  void release(Slot& slot, Task* after);
  void release_inputs(const Node& node, Task* after);
  void add_inputs(Task& task, const Node& node) const;

  const Program& program_;
  BufferPools& pools_;
  Recording& recording_;
  std::deque<Slot> all_slots_;
  std::vector<std::vector<Slot*>> slots_;
};

}  // namespace nibble::graph
