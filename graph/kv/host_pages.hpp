#pragma once

#include "kernel_selector/attention/kv_format.hpp"
#include "nibble/tensor.hpp"

namespace nibble::graph {

/// Pages of one cache in host memory, one after the other. A position counts through all of them.
class HostPages {
 public:
  /// Zeros.
  HostPages(const selector::KvFormat& format, std::int64_t pages);

  const Tensor& bytes() const { return bytes_; }

  /// Both take a row of `format.dim` numbers. `set` narrows it as the kernels do.
  void get(std::int64_t head, std::int64_t position, float* row) const;
  void set(std::int64_t head, std::int64_t position, const float* row);

 private:
  Tensor elements(std::int64_t head, std::int64_t position) const;
  float* scale(std::int64_t head, std::int64_t position) const;
  std::byte* head_start(std::int64_t head, std::int64_t position) const;

  selector::KvFormat format_;
  Tensor bytes_;
};

}  // namespace nibble::graph
