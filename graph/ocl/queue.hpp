#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "graph/ocl/device.hpp"

namespace nibble::ocl {

struct Event {
  struct Handle;
  std::shared_ptr<Handle> handle;

  explicit operator bool() const { return handle != nullptr; }
  void wait() const;
  bool done() const;
  /// Nanoseconds on the device's clock. They need a profiling queue and a finished command.
  std::uint64_t start_time() const;
  std::uint64_t end_time() const;
};

/// A built kernel source, shared by all who run it.
struct Program {
  struct Handle;
  std::shared_ptr<const Handle> handle;
};

/// A program's kernel function with its arguments. One thread at a time may use it.
class Kernel {
 public:
  struct Handle;

  explicit Kernel(const Program& program);
  void set(std::size_t index, const Buffer& buffer);
  void set(std::size_t index, std::string_view bytes);
  const Handle& handle() const { return *handle_; }

 private:
  std::shared_ptr<Handle> handle_;
};

/// `count` lines of `bytes` bytes, a pitch apart in each buffer.
struct Lines {
  std::size_t count, bytes;
  std::size_t from_offset, from_pitch;
  std::size_t to_offset, to_pitch;
};

/// An in-order command queue. Nothing waits unless it says so; host memory must stay valid until the command is done.
class Queue {
 public:
  struct Handle;

  explicit Queue(Device& device, bool profiling = false);
  /// A queue whose copies several threads use. Its `finish` does not wait for what the others queue meanwhile.
  static Queue shared(Device& device, bool profiling);

  void launch(const Kernel& kernel, const std::array<std::int64_t, 3>& groups, std::int64_t group_size,
              Event* event = nullptr);
  void write(const Buffer& to, const void* from, std::size_t bytes, std::size_t offset = 0);
  Event read(const Buffer& from, void* to, std::size_t bytes, std::size_t offset = 0);
  void copy(const Buffer& from, const Buffer& to, std::size_t bytes, std::size_t from_offset = 0,
            std::size_t to_offset = 0);
  void copy(const Buffer& from, const Buffer& to, const Lines& lines);
  void fill(const Buffer& buffer, std::uint8_t byte) { fill(buffer, byte, buffer.size(), 0); }
  /// Both numbers are multiples of 4.
  void fill(const Buffer& buffer, std::uint8_t byte, std::size_t bytes, std::size_t offset);
  /// Waits until the first `bytes` can be read, or overwritten, through the pointer.
  void* map(const Buffer& buffer, std::size_t bytes, bool for_writing);
  /// Maps whole buffers with one wait: the first `inputs` for reading, the others for overwriting. A null one gives
  /// null.
  std::vector<void*> map(std::span<const Buffer* const> buffers, std::size_t inputs);
  void unmap(const Buffer& buffer, void* pointer);
  void unmap(std::span<const Buffer* const> buffers, std::size_t inputs, std::span<void* const> pointers);
  /// Has the host do `work` on buffers that are mapped in that way, in the queue's order. It must own what it uses.
  void on_host(std::span<const Buffer* const> buffers, std::size_t inputs,
               std::function<void(std::span<void* const>)> work);
  Event marker();
  /// A marker whose start time is that of `start`, to time all that was queued between the two.
  Event marker_since(const Event& start);
  void flush();
  void finish();

  Device& device() const { return *device_; }
  const Handle& handle() const { return *handle_; }

  /// While this is set, `on_host` leaves its work to another thread and does not wait. After such work has failed,
  /// every wait for the queue does. No other queue may map the same buffers meanwhile.
  bool defers_host_work = false;

 private:
  /// `by_others` gets the mappings that were under way already.
  std::vector<void*> start_mapping(std::span<const Buffer* const> buffers, std::size_t inputs,
                                   std::vector<Event>& by_others);

  Device* device_;
  std::shared_ptr<Handle> handle_;
  bool shared_ = false;
};

}  // namespace nibble::ocl
