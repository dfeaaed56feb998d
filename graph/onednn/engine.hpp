#pragma once

#include <oneapi/dnnl/dnnl.hpp>

#include "graph/onednn/call.hpp"
#include "kernel_selector/library.hpp"

namespace nibble::onednn {

using Layout = dnnl::memory::desc;

/// What a call is prepared with.
struct Context {
  const dnnl::engine& engine;
  const ocl::Runtime& runtime;
  /// Null if the call is only built, and will not run.
  Workspace* workspace;

  /// Makes a buffer of the workspace at least this large.
  const ocl::Buffer* reserve(std::size_t slot, std::size_t bytes) const;
};

/// Has a primitive take its working memory from the caller, without which it is tied to one thread.
dnnl::primitive_attr with_own_scratchpad();

/// Lends buffers to oneDNN while it lives. The first `inputs` are read, and the others overwritten.
class Loan {
 public:
  Loan(const dnnl::engine& engine, ocl::Queue& queue, std::vector<const ocl::Buffer*> buffers, std::size_t inputs);
  ~Loan();
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  dnnl::memory memory(std::size_t buffer, const Layout& layout) const;
  const dnnl::stream& stream() const { return stream_; }

  /// Hands the buffers back to the queue, and reports what the destructor could not.
  void end();

 private:
  const dnnl::engine& engine_;
  ocl::Queue& queue_;
  std::vector<const ocl::Buffer*> buffers_;
  std::size_t inputs_;
  std::vector<void*> pointers_;
  dnnl::stream stream_;
};

/// A copy of a buffer that never changes, in another layout. `make` runs once for each buffer and layout.
ocl::Buffer rearranged(const ocl::Buffer& constant, const Layout& layout, const std::function<ocl::Buffer()>& make);

Call prepare(const selector::WeightsProduct& product, const Context& context);
Call prepare(const selector::MatMul& matmul, const Context& context);
Call prepare(const selector::Convolution& convolution, const Context& context);

}  // namespace nibble::onednn
