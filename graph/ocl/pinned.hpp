#pragma once

#include "graph/ocl/runtime.hpp"
#include "nibble/error.hpp"

namespace nibble::ocl {

/// Pinned host memory, mapped for as long as it lives. Copies to and from it need no staging by the driver.
class PinnedMemory {
 public:
  PinnedMemory(const Runtime& runtime, Queue queue, std::size_t bytes)
      : queue_(std::move(queue)),
        buffer_(runtime.allocate(bytes, Placement::pinned)),
        data_(queue_.map(buffer_, buffer_.size(), true)) {}
  /// Waits for the copies that are queued.
  ~PinnedMemory() {
    try {
      queue_.unmap(buffer_, data_);
      queue_.finish();
    } catch (const Error&) {
      // The device has failed, which the next call on this queue reports.
    }
  }
  PinnedMemory(const PinnedMemory&) = delete;
  PinnedMemory& operator=(const PinnedMemory&) = delete;

  void* data() const { return data_; }
  std::size_t size() const { return buffer_.size(); }

 private:
  Queue queue_;
  Buffer buffer_;
  void* data_;
};

}  // namespace nibble::ocl
