#pragma once

#include "graph/exec/program.hpp"
#include "graph/kv/kv_pool.hpp"
#include "src/llm/page_tables.hpp"

namespace nibble::llm {

/// A compiled model's KV cache, which all its requests and engines share: the pages on the device, and the account of
/// them. For a model without KV caches it has no page groups, and its tables only count tokens.
class PagedCache : PageStore {
 public:
  explicit PagedCache(const graph::Program& program);

  /// Null without KV caches.
  const std::shared_ptr<graph::KvPool> pool;
  PageTables tables;

  std::int64_t byte_size() const { return pool ? pool->byte_size() : 0; }
  /// The most tokens that one sequence can have in it, if Options::kv_cache_tokens limits that.
  std::optional<std::int64_t> longest_sequence() const;
  /// The failure of a sequence of so many tokens that finds no room.
  OutOfMemory shortage(std::int64_t tokens) const;

 private:
  std::int64_t grow(std::size_t group, std::int64_t pages, bool urgent) override;
  void copy(std::size_t group, Page from, Page to) override { pool->copy(group, from, to); }
  void hand_over(std::size_t group, Page page) override;

  std::optional<std::int64_t> bound_;
  bool poisons_;
};

}  // namespace nibble::llm
