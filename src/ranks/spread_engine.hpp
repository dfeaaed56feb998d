#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <set>

#include "src/ranks/balancer.hpp"
#include "src/ranks/engine_part.hpp"

namespace nibble::ranks {

class Team;

/// The calls of an Engine on a split model. Each request lives on one rank, and a step is one step of every rank.
class SpreadEngine {
 public:
  /// What each rank's own engine gets.
  static EngineOptions options_of_a_part(EngineOptions options);

  /// `own` is rank 0's engine, with such options.
  SpreadEngine(Team& team, Engine::Impl& own, const EngineOptions& options);
  ~SpreadEngine();

  RequestId add(std::span<const std::int64_t> prompt, const GenerationOptions& options, TokenMask allowed);
  void allow(RequestId request, TokenMask allowed);
  void cancel(RequestId request);
  std::vector<EngineEvent> step();
  bool idle() const;
  EngineStatistics statistics() const;

 private:
  struct Open {
    int rank;
    bool constrained;
  };

  void await_masks(std::unique_lock<std::mutex>& lock);
  std::vector<StepReply> command(std::vector<StepOrder> orders);
  void note(const EngineEvent& event);

  Team& team_;
  Engine::Impl& own_;
  EnginePart part_;
  EngineOptions options_;
  std::int64_t number_;
  std::chrono::steady_clock::duration last_step_{};

  /// Guards what any thread may touch, which is all below.
  mutable std::mutex mutex_;
  std::condition_variable ordered_;
  Balancer balancer_;
  RequestId last_id_ = 0;
  std::map<RequestId, Open> open_;
  std::set<RequestId> lacking_masks_;
  /// By rank, for the next step.
  std::vector<StepOrder> orders_;
  EngineStatistics statistics_;
};

}  // namespace nibble::ranks
