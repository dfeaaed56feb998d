#pragma once

#include <functional>
#include <limits>
#include <map>

#include "src/llm/sequence.hpp"

namespace nibble::llm {

/// Decides what each step computes, and keeps every sequence's account. It touches no device.
///
/// A step has a row of each sequence that is decoding, and then chunks of prompts up to a budget of rows. When pages
/// run out, the youngest sequence is preempted: it gives up its pages, waits, and later computes its text again.
///
/// A constrained sequence joins a step if it has its mask, or in the hope that the mask comes while the model runs.
class Scheduler {
 public:
  struct Rules {
    std::int64_t step_rows, max_sequences;
    /// Without this, sequences take turns.
    bool can_share = true;
    /// Each token of a longer text takes one step over all of it.
    std::int64_t longest_cut = std::numeric_limits<std::int64_t>::max();
    /// Whether pages behind a sliding window are released, and whether computed text is reused.
    bool slides = true, caches = true;
    /// As graph::StepRules::regime.
    std::function<std::int64_t(std::int64_t)> regime = [](std::int64_t /*length*/) { return 0; };
    /// The failure of a sequence of so many tokens that finds no room even alone.
    std::function<std::exception_ptr(std::int64_t)> shortage = {};
    /// The most rows of prompts in a step that scores one, in which every row has logits.
    std::int64_t scoring_rows = std::numeric_limits<std::int64_t>::max();
  };

  Scheduler(PageTables& tables, TextCache& cache, Rules rules)
      : tables_(tables), cache_(cache), rules_(std::move(rules)) {}

  /// Ids must rise.
  void add(std::shared_ptr<Sequence> sequence);
  void cancel(RequestId id);
  void allow(RequestId id, std::vector<std::uint32_t> mask);
  /// Whether sequences are running, and each of them waits for a mask.
  bool all_lack_masks() const;
  bool any_constrained() const;
  std::int64_t step_rows() const { return rules_.step_rows; }
  bool may_admit() const { return !waiting_.empty() && std::ssize(running_) < rules_.max_sequences; }

  /// Picks a step and reserves its pages; it may be empty. `ahead` says that the last step is still to be completed, in
  /// which case nothing is preempted. Then call `queued` or `failed`.
  Batch next(bool ahead);
  /// How many of `most` further tokens a sequence that is decoding could take in the same step.
  std::int64_t draft_room(const Sequence& sequence, std::int64_t most) const;
  /// Adds rows for a draft to a step that is not ahead, if there are pages to spare. Nothing may be queued behind it.
  void add_draft(Batch& batch, Sequence& sequence, std::vector<Token> draft);
  void queued(const Batch& batch);
  /// Before the sampler of a step that `draws_later`: voids the draws of the sequences that have no mask by now.
  void drop_unmasked(Batch& batch);
  /// Undoes `queued` for the latest step, whose sampler could not follow. Then call `failed`.
  void take_back(Batch& batch);
  /// `drawn` has a token, or a selector::NoToken, for each draw. `logprobs` has, entry by entry, those of the scored
  /// rows and then those of the draws if the options ask for it.
  void completed(const Batch& batch, std::span<const std::int32_t> drawn, std::vector<TokenLogprobs> logprobs = {});
  /// The step could not be queued. Sequences that shared it try again alone, so that only the cause fails.
  /// Unless its state is known to be `intact`, what that one has computed leaves the cache.
  void failed(const Batch& batch, const std::exception_ptr& error, bool intact);
  /// The device has failed, which ends every sequence.
  void lost(const std::exception_ptr& error);

  std::vector<EngineEvent> take_events() { return std::exchange(events_, {}); }
  /// Fills in its own fields.
  void count(EngineStatistics& statistics) const;

 private:
  /// By age, the oldest first.
  using Sequences = std::map<RequestId, std::shared_ptr<Sequence>>;

  bool can_cut(const Sequence& sequence) const { return sequence.length() <= rules_.longest_cut; }
  std::int64_t regime_of(const Sequence& sequence) const;
  std::int64_t chunk_of(const Sequence& sequence) const;
  void restore(Sequence& sequence);
  bool reserve(Sequence& sequence, std::int64_t end, bool urgent);
  void give_up(Sequence& sequence, bool trusted);
  bool awaits_prefix(const Sequence& sequence, std::span<const Sequence* const> prefilling) const;
  void admit();
  std::vector<Batch::Entry> choose() const;
  Sequence* find(RequestId id) const;
  void complete(const Batch::Entry& entry, std::span<const std::int32_t> tokens, std::span<TokenLogprobs> logprobs);
  void take_token(Sequence& sequence, Token token, std::optional<TokenLogprobs> logprobs);
  void report(Sequence& sequence, EngineEvent event);
  void end(Sequence& sequence, EngineEvent event);

  PageTables& tables_;
  TextCache& cache_;
  Rules rules_;
  Sequences running_, waiting_;
  std::vector<EngineEvent> events_;
  std::int64_t steps_ = 0, computed_tokens_ = 0, preemptions_ = 0, late_masks_ = 0;
};

}  // namespace nibble::llm
