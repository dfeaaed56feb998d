#pragma once

#include <variant>

#include "graph/ocl/stream.hpp"
#include "graph/onednn/call.hpp"

namespace nibble::graph {

/// One item of a plan with its buffers bound. It reads them anew each time it runs.
class Command {
 public:
  /// `event` gets the device's times, if the queue is profiling.
  void enqueue(ocl::Queue& queue, ocl::Event* event = nullptr);
  /// Whether it may read or write the buffer.
  bool touches(const ocl::Buffer& buffer) const;

 private:
  friend class Launcher;
  struct LibraryCall {
    onednn::Call call;
    std::vector<const ocl::Buffer*> buffers;
  };
  struct Copy {
    const ocl::Buffer *from, *to;
    std::size_t bytes;
  };
  using Item = std::variant<ocl::Stream::Bound, LibraryCall, Copy>;

  explicit Command(Item item) : item_(std::move(item)) {}

  Item item_;
};

/// Turns the items of plans into commands for one stream. It must outlast them.
class Launcher {
 public:
  explicit Launcher(ocl::Stream& stream) : stream_(stream) {}

  ocl::Stream& stream() const { return stream_; }
  Command bind(const selector::Item& item, const ocl::Bindings& bindings);
  /// Keeps its kernel object for a later `bind`.
  void recycle(Command command);

 private:
  ocl::Stream& stream_;
  onednn::Workspace workspace_;
};

}  // namespace nibble::graph
