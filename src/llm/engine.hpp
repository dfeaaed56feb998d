#pragma once

#include <condition_variable>

#include "src/llm/draft/speculator.hpp"
#include "src/llm/scheduler.hpp"
#include "src/llm/step_runner.hpp"
#include "src/plugin/impl.hpp"

namespace nibble {

namespace ranks {
class SpreadEngine;
}

/// Joins the scheduler to the device, and keeps a step queued ahead.
class Engine::Impl {
 public:
  /// It runs on the request's network. With a `cache` of the caller's, pages behind a window are kept unless the KV
  /// cache is bounded.
  Impl(InferRequest request, const EngineOptions& options, llm::TextCache* cache = nullptr);

  /// Fails as `add` would.
  void check(std::span<const std::int64_t> prompt, const GenerationOptions& options, TokenMask allowed);
  RequestId add(std::span<const std::int64_t> prompt, const GenerationOptions& options, TokenMask allowed = {});
  void allow(RequestId request, TokenMask allowed);
  void cancel(RequestId request);
  std::vector<EngineEvent> step();
  bool idle() const;
  EngineStatistics statistics() const;

  graph::Network& network() const { return request_.impl().network; }
  llm::ModelFeed& feed() { return runner_.feed(); }

  /// With experts across ranks it takes the public calls, and this engine gets rank 0's part of the requests.
  std::shared_ptr<ranks::SpreadEngine> spread;

 private:
  llm::Scheduler::Rules rules(const EngineOptions& options, bool slides) const;
  void take_orders();
  bool await_orders(std::chrono::steady_clock::time_point limit);
  void await_masks(const llm::Batch& batch);
  void queue_step();
  void queue_draws();
  void advance();

  InferRequest request_;
  llm::PagedCache& pages_;
  /// Whether all variables are in pages or slots, from which a step that was queued in vain is taken back for nothing.
  bool only_pages_;
  /// With experts across ranks, queueing a step takes as long as running it, and a wait holds up the other ranks.
  bool split_;
  llm::StepRunner runner_;
  llm::EmbeddingKeys embedding_keys_;
  std::unique_ptr<llm::TextCache> own_cache_;
  /// Null without drafts. It outlives the sequences, which may hold pages of its model.
  std::unique_ptr<llm::Speculator> speculator_;
  llm::Scheduler scheduler_;
  /// The oldest first.
  std::deque<llm::Batch> queued_;
  /// The host's wait for masks so far, and its whole wait in each of the last two steps, the latest first.
  std::chrono::duration<double> awaiting_masks_{};
  std::array<double, 2> spare_seconds_{};

  /// Guards what any thread may touch, which is all below.
  mutable std::mutex mutex_;
  RequestId last_id_ = 0;
  std::vector<std::shared_ptr<llm::Sequence>> added_;
  std::vector<RequestId> cancelled_;
  std::vector<std::pair<RequestId, std::vector<std::uint32_t>>> masks_;
  std::condition_variable ordered_;
  bool busy_ = false;
  EngineStatistics statistics_;
};

}  // namespace nibble
