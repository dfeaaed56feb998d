#pragma once

#include "graph/ocl/pinned.hpp"
#include "graph/ocl/stream.hpp"

namespace nibble::graph {

/// Copies a network's inputs and outputs. A driver moves ordinary host memory through a pinned buffer on one thread, at
/// a fraction of the bus's speed. So large tensors go through pinned memory here, in pieces that several threads copy
/// while others are on the bus.
class LargeCopies {
 public:
  explicit LargeCopies(ocl::Stream& stream) : stream_(stream) {}

  /// As ocl::Stream's.
  void upload(const Tensor& tensor, const ocl::Buffer& to);
  void download(const ocl::Buffer& from, const Tensor& tensor);

  /// For output `index`. A large one gets the memory of the one before it if nobody holds that any more, since faulting
  /// in new pages takes longer than filling them.
  Tensor output_tensor(std::size_t index, DataType type, const Shape& shape);

 private:
  bool is_large(std::size_t bytes) const;
  /// Waits until pinned memory for `bytes`, or as many as fit, is free.
  std::span<std::byte> staging(std::size_t bytes);

  ocl::Stream& stream_;
  std::optional<ocl::PinnedMemory> pinned_;
  ocl::Event uploaded_;
  std::map<std::size_t, std::shared_ptr<const Tensor>> outputs_;
};

}  // namespace nibble::graph
