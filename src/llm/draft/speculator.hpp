#pragma once

#include <chrono>

#include "graph/exec/network.hpp"
#include "src/llm/draft/drafter.hpp"
#include "src/llm/draft/planner.hpp"
#include "src/llm/scheduler.hpp"

namespace nibble::llm {

/// The most rows in a step with drafts. Beyond them a device is busy enough.
inline constexpr std::int64_t most_drafted_rows = 32;

/// Fails unless rejected tokens can be taken back from the model's state. `what` names it in the message.
void require_drafts(const graph::Program& program, std::string_view what);

/// Speculative decoding: gives the scheduler drafts for the steps in which they pay.
///
/// The model draws a token after each row of a draft, as it would have without one, since a draw depends only on the
/// logits, the seed and the position. The draft is accepted for as long as it agrees with those tokens.
class Speculator {
 public:
  /// Null if the options ask for no drafts.
  static std::unique_ptr<Speculator> make(const DraftOptions& options, const graph::Program& program,
                                          std::int64_t vocabulary, Scheduler& scheduler);
  Speculator(std::unique_ptr<Drafter> drafter, std::optional<std::int64_t> fixed_tokens, bool gpu, Scheduler& scheduler)
      : drafter_(std::move(drafter)), fixed_tokens_(fixed_tokens), planner_(gpu), scheduler_(scheduler) {}

  /// For a step that could be queued ahead: whether to wait for the last one's tokens instead, and draft after them.
  bool wants(const Batch& batch) { return !wishes(batch).empty(); }
  /// For a step that is not queued ahead.
  void add_drafts(Batch& batch);
  /// After the scheduler's `completed`, for every step.
  void completed(const Batch& batch);
  /// Fills in its own fields.
  void count(EngineStatistics& statistics) const;

 private:
  using Clock = std::chrono::steady_clock;

  std::vector<Drafter::Wish> wishes(const Batch& batch);

  std::unique_ptr<Drafter> drafter_;
  std::optional<std::int64_t> fixed_tokens_;
  DraftPlanner planner_;
  Scheduler& scheduler_;
  Clock::time_point last_step_ = Clock::now();
  /// Since that step.
  std::chrono::duration<double> drafting_{};
  std::int64_t drafted_ = 0, accepted_ = 0, failed_ = 0;
};

}  // namespace nibble::llm
