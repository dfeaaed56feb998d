#pragma once

#include <mutex>

#include "graph/evaluation.hpp"
#include "graph/exec/binder.hpp"

namespace nibble::graph {

/// Makes a recording during an inference with new shapes: it infers them, selects and builds kernels, and binds
/// buffers. Nothing runs until all that is done, unless a shape depends on a result.
class Recorder {
 public:
  /// What the network gives it.
  class Host {
   public:
    /// The shape of a tensor that the network holds; none for any other node. The same for its buffer.
    virtual std::optional<Shape> held_shape(const Node& node, Operands in) const = 0;
    virtual const ocl::Buffer* held_buffer(const Node& node) const = 0;
    virtual Tensor input_value(const Node& node) const = 0;
    /// Keeps the KV cache's buffers from changing.
    virtual std::unique_lock<std::mutex> lock_pages() const = 0;
    /// Queues the recording's tasks from `first` on.
    virtual void run(Recording& recording, std::size_t first) = 0;

   protected:
    ~Host() = default;
  };

  Recorder(const Program& program, Host& host, Choices& choices, BufferPools& pools, Recording& recording);

  /// Fills the recording, and has the host run all of it.
  void record();

 private:
  Tensor source_value(Value value);
  void bind(Task task);
  void bind_and_run();

  const Program& program_;
  Host& host_;
  Choices& choices_;
  Recording& recording_;
  Binder binder_;
  Evaluation evaluation_;
  /// The nodes whose shapes are known, and that are still to be bound.
  std::vector<Task> planned_;
};

}  // namespace nibble::graph
