#pragma once

#include <mutex>

#include "graph/kv/host_pages.hpp"
#include "graph/kv/kv_layout.hpp"
#include "graph/kv/step.hpp"
#include "graph/ocl/runtime.hpp"

namespace nibble::graph {

/// The pages of one compiled model's KV caches on their devices, in a buffer for each cache. It starts empty and grows.
/// It knows nothing of sequences, and any thread may use it.
///
/// All who read or write its pages share its one queue on each device. A page may therefore change hands, and a buffer
/// grow, while commands that use them are still to run.
class KvPool {
 public:
  KvPool(KvLayout layout, ocl::Runtimes runtimes);

  const KvLayout& layout() const { return layout_; }
  const ocl::Queue& queue(std::size_t part = 0) const { return queues_[part]; }
  /// It stays at one address as it grows, so launches can be bound to it. Bind and queue them under `lock`.
  const ocl::Buffer& buffer(std::size_t variable) const { return buffers_.at(variable); }
  std::unique_lock<std::mutex> lock() const { return std::unique_lock(mutex_); }

  /// Grows a page group to `pages` or a little more, as far as Options::kv_cache_tokens and the device allow, and
  /// returns how many it has then. Unless it is `urgent`, that leaves memory for the inferences.
  std::int64_t grow(std::size_t group, std::int64_t pages, bool urgent);
  void copy(std::size_t group, Page from, Page to);
  /// Fills a page with NaN.
  void poison(std::size_t group, Page page);

  /// Both wait. `no_page` is read as zeros.
  HostPages read(std::size_t variable, std::span<const Page> pages);
  void write(std::size_t variable, std::span<const Page> pages, const HostPages& contents);

  std::int64_t byte_size() const;

 private:
  std::int64_t most_pages(std::size_t group, bool urgent) const;
  std::int64_t most_pages_on(std::size_t part, std::size_t group, bool urgent) const;

  KvLayout layout_;
  /// By part.
  ocl::Runtimes runtimes_;
  std::vector<ocl::Queue> queues_;
  mutable std::mutex mutex_;
  std::map<std::size_t, ocl::Buffer> buffers_;
  std::vector<std::int64_t> capacities_;
};

}  // namespace nibble::graph
