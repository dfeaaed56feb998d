#pragma once

#include <list>
#include <map>
#include <utility>
#include <vector>

#include "graph/ocl/pinned.hpp"
#include "graph/ocl/transfers.hpp"
#include "nibble/tensor.hpp"

namespace nibble::ocl {

/// Where a launch finds its buffers. It reads them anew each time it runs. A null or missing entry is a null pointer.
struct Bindings {
  std::vector<const Buffer*> inputs, outputs, scratch = {};
};

/// A queue with the kernel objects, counters and staging memory that go with it. One thread at a time may use it.
class Stream {
 public:
  /// A launch with its arguments set. Running it again sets only those that have changed.
  class Bound {
   public:
    void enqueue(Queue& queue, Event* event = nullptr);
    /// Whether it may read or write the buffer.
    bool touches(const Buffer& buffer) const;

   private:
    friend class Stream;
    struct Pointer {
      std::size_t index;
      const Buffer* buffer;
      std::uint64_t id;
    };

    void launch(Queue& queue, Event* event);
    bool is_stale() const;

    Program program_;
    std::optional<Kernel> kernel_;
    std::array<std::int64_t, 3> groups_{};
    std::int64_t group_size_ = 0;
    std::vector<Pointer> pointers_;
    /// For its tables: the buffers, and the launches that fill in addresses whenever a buffer has been replaced.
    std::list<Buffer> tables_;
    std::vector<Bound> fillers_;
    bool follows_addresses_ = true;
  };

  /// It makes a queue of its own unless it is given one to share.
  explicit Stream(std::shared_ptr<const Runtime> runtime, const std::optional<Queue>& queue = {});
  /// Waits, since commands may still be reading host memory.
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  const Runtime& runtime() const { return *runtime_; }
  const std::shared_ptr<const Runtime>& shared_runtime() const { return runtime_; }
  Queue& queue() { return queue_; }

  /// Null for an argument that is no buffer, or absent.
  const Buffer* buffer_for(const selector::Arg& arg, const Bindings& bindings) const;
  Bound bind(const selector::Launch& launch, const Bindings& bindings);
  /// Keeps the kernel object for a later `bind`.
  void recycle(Bound bound);

  /// Queues a plan of nothing but launches once, with scratch of its own.
  void run(const selector::Plan& plan, Bindings bindings);

  /// Queues a copy of the tensor into the buffer, and keeps the tensor until the next wait.
  void upload(const Tensor& tensor, const Buffer& to, std::size_t offset = 0);
  Buffer upload(const Tensor& tensor);
  /// Fills the tensor from the start of the buffer, and waits.
  void download(const Buffer& from, const Tensor& tensor);
  void finish();
  /// For a caller that waits by events: the tensors that it must keep until what is queued now is done.
  std::vector<Tensor> take_uploads() { return std::exchange(uploading_, {}); }

  /// How many copies went by kernel.
  std::int64_t kernel_copies() const { return kernel_copies_; }

 private:
  struct Staging {
    Buffer buffer;
    Event free_after;
  };

  void wait_quietly();
  const Buffer& make_table(const selector::Arg& arg, const Bindings& bindings, Bound& bound);
  CopyRoute route_for(Direction direction, const Tensor& tensor);
  /// Null if all is in use.
  Staging* free_staging();
  void copy_by_kernel(const Buffer& from, const Buffer& to, std::size_t bytes, Event* event);

  std::shared_ptr<const Runtime> runtime_;
  Queue queue_;
  Buffer counters_;
  std::multimap<const Program::Handle*, std::pair<Program, Kernel>> idle_kernels_;
  std::vector<Tensor> uploading_;
  std::vector<Staging> staging_;
  std::optional<PinnedMemory> pinned_;
  std::optional<Kernel> copy_kernel_;
  std::int64_t kernel_copies_ = 0;
};

}  // namespace nibble::ocl
