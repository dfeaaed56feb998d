#pragma once

#include <atomic>

#include "src/llm/scheduler.hpp"
#include "src/llm/step_runner.hpp"
#include "src/plugin/impl.hpp"

namespace nibble {

/// Joins the scheduler to the device, and keeps a step queued ahead.
class Engine::Impl {
 public:
  /// It runs on the request's network. With a `cache` of the caller's, pages behind a window are kept unless the KV
  /// cache is bounded.
  Impl(InferRequest request, const EngineOptions& options, llm::TextCache* cache = nullptr);

  RequestId add(std::span<const std::int64_t> prompt, const GenerationOptions& options);
  void cancel(RequestId request);
  std::vector<EngineEvent> step();
  bool idle() const;
  EngineStatistics statistics() const;

  graph::Network& network() const { return request_.impl().network; }
  llm::ModelFeed& feed() { return runner_.feed(); }

 private:
  llm::Scheduler::Rules rules(const EngineOptions& options, bool slides) const;
  void take_orders();
  void queue_step();

  InferRequest request_;
  llm::PagedCache& pages_;
  /// Whether all variables are KV caches, from which a step that was queued in vain is taken back for nothing.
  bool only_pages_;
  llm::StepRunner runner_;
  std::unique_ptr<llm::TextCache> own_cache_;
  llm::Scheduler scheduler_;
  /// The oldest first.
  std::deque<llm::Batch> queued_;

  /// Guards what any thread may touch, which is all below.
  mutable std::mutex mutex_;
  RequestId last_id_ = 0;
  std::vector<std::shared_ptr<llm::Sequence>> added_;
  std::vector<RequestId> cancelled_;
  bool busy_ = false;
  EngineStatistics statistics_;
};

}  // namespace nibble
