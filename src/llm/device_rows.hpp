#pragma once

#include "graph/ocl/stream.hpp"

namespace nibble::llm {

/// Rows of one size in a buffer that grows, each lent to one sequence.
class DeviceRows {
 public:
  /// A row's number. The row is free again when the last copy goes.
  using Slot = std::shared_ptr<const std::int32_t>;

  Slot add(ocl::Stream& stream, const Tensor& row);
  const ocl::Buffer& buffer() const { return buffer_; }

 private:
  ocl::Buffer buffer_;
  std::vector<std::weak_ptr<const std::int32_t>> slots_;
};

}  // namespace nibble::llm
