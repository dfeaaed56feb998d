#pragma once

#include <optional>

#include "graph/ocl/stream.hpp"

namespace nibble::ocl {

/// Carries a buffer's contents from one device to another. They share no context, so it goes through host memory.
class Crossing {
 public:
  /// Queues the way to the host.
  void send(Stream& from, const Buffer& buffer, std::size_t bytes);
  /// Leaves that to `receive`, which copies beside the sender's later work once `made` is done. The buffer must keep
  /// its contents until then.
  void leave(Stream& from, const Buffer& buffer, std::size_t bytes, Event made);
  bool was_left() const { return left_.has_value(); }
  /// Queues the rest of the way for what was sent last. Unless that queue defers host work, this waits for the sender.
  void receive(Stream& to, const Buffer& buffer);

 private:
  struct Parcel;
  struct Left {
    Stream* from;
    Buffer buffer;
    std::size_t bytes;
    Event made;
  };

  void read(const Runtime& runtime, Queue& queue, const Buffer& buffer, std::size_t bytes);

  /// A new one is needed only while all others are on their way.
  std::vector<std::shared_ptr<Parcel>> parcels_;
  std::shared_ptr<Parcel> sent_;
  std::optional<Left> left_;
  std::optional<Queue> beside_;
};

}  // namespace nibble::ocl
