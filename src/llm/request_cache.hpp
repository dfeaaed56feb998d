#pragma once

#include "graph/exec/network.hpp"
#include "src/llm/paged_cache.hpp"

namespace nibble::llm {

/// The KV caches of one InferRequest: a page table for each entry of its batch, all of one length. It keeps every
/// token, also behind a sliding window, since its caller may read them or go back to them. Each table also has its
/// sequence's recurrent states.
class RequestCache {
 public:
  RequestCache(PagedCache& cache, graph::Network& network) : cache_(cache), network_(network) {}

  bool holds(std::size_t variable) const { return network_.program().kv().caches.contains(variable); }

  /// Queues the network's inference on these sequences, reordered by its beams. If that fails they are as they were.
  void enqueue();

  /// As f32 [batch, heads, tokens, dim]. Callers set and reset the caches one by one, but they must agree in batch and
  /// length by the next inference. A recurrent state has the shape that the model declares.
  Tensor get(std::size_t variable);
  void set(std::size_t variable, const Tensor& value);
  void reset(std::size_t variable);
  /// None for a recurrent state, which keeps no single tokens.
  std::optional<std::int64_t> length(std::size_t variable) const;
  /// Drops the last tokens from all of them.
  void trim(std::int64_t count);

  /// Its one sequence, which it starts if it has none, for an engine to continue or replace.
  std::shared_ptr<PageTable>& only_sequence();

 private:
  struct Extent {
    std::int64_t batch = 0, length = 0;
    bool operator==(const Extent&) const = default;
  };
  using Tables = std::vector<std::shared_ptr<PageTable>>;

  const graph::KvLayout::Cache& cache_of(std::size_t variable) const {
    return network_.program().kv().caches.at(variable);
  }
  /// The sequences that have pages or states.
  std::int64_t held_batch() const;
  Extent in_pages() const;
  Extent extent(std::size_t variable) const;
  std::optional<std::pair<Extent, Extent>> disagreement() const;
  Tensor read_states(std::size_t variable);
  void write_states(const std::map<std::size_t, Tensor>& values, std::int64_t batch);
  void store_caches(Extent wanted);
  void store_given();
  Tables reordered(std::int64_t batch);
  Tables prepare(std::int64_t batch, std::int64_t tokens);

  PagedCache& cache_;
  graph::Network& network_;
  Tables tables_;
  /// Values that were set, which wait on the host until all caches agree.
  std::map<std::size_t, Tensor> given_;
};

}  // namespace nibble::llm
