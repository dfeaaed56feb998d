#include "src/llm/scheduler.hpp"

#include <fmt/core.h>

#include <cmath>

namespace nibble::llm {
namespace {

using End = EngineEvent::End;

bool wants_tokens(const Sequence& sequence) {
  return sequence.length() - sequence.prompt_size < sequence.options.max_new_tokens;
}

/// A chunk of about so many rows that does not end among rows that look ahead. It stops before them, or if it starts
/// with them takes them all.
std::int64_t unbroken(const Sequence& sequence, std::int64_t rows) {
  const std::int64_t past = sequence.table->length;
  const PromptEmbeddings* given = sequence.broken_at(past + rows);
  if (given == nullptr) return rows;
  return (given->start > past ? given->start : end_of(*given)) - past;
}

std::exception_ptr no_token(const Sequence& sequence, std::int32_t code) {
  const bool adjusted =
      sequence.constrained || sequence.options.min_new_tokens > 0 || !sequence.options.logit_bias.empty();
  return std::make_exception_ptr(
      Error(fmt::format("the model's logits after {} tokens {}, so no token can be chosen", sequence.tokens.size(),
                        code == static_cast<std::int32_t>(selector::NoToken::nan_logit) ? "contain NaN"
                        : adjusted ? "are all minus infinity or ruled out by the request"
                                   : "are all minus infinity")));
}

/// Null if all of an entry's scored rows have a log probability.
std::exception_ptr no_score(const Batch::Entry& entry, std::span<const TokenLogprobs> scores) {
  const auto bad = std::ranges::find_if(scores, [](const TokenLogprobs& score) { return std::isnan(score.logprob); });
  if (bad == scores.end()) return {};
  return std::make_exception_ptr(Error(
      fmt::format("the model's logits after {} tokens contain NaN or are all minus infinity, so the prompt has no "
                  "log probabilities",
                  entry.first_scored + (bad - scores.begin()) + 1)));
}

}  // namespace

void Scheduler::add(std::shared_ptr<Sequence> sequence) {
  if (!wants_tokens(*sequence)) return end(*sequence, {.end = End::length});
  waiting_.emplace(sequence->id, std::move(sequence));
}

Sequence* Scheduler::find(RequestId id) const {
  for (const Sequences* list : {&running_, &waiting_}) {
    if (const auto found = list->find(id); found != list->end()) return found->second.get();
  }
  return nullptr;
}

void Scheduler::cancel(RequestId id) {
  if (Sequence* sequence = find(id)) end(*sequence, {.end = End::cancelled});
}

void Scheduler::allow(RequestId id, std::vector<std::uint32_t> mask) {
  if (Sequence* sequence = find(id); sequence != nullptr && sequence->constrained) sequence->mask = std::move(mask);
}

bool Scheduler::all_lack_masks() const {
  return !running_.empty() &&
         std::ranges::all_of(running_, [](const auto& entry) { return entry.second->lacks_mask(); });
}

bool Scheduler::any_constrained() const {
  return std::ranges::any_of(running_, [](const auto& entry) { return entry.second->constrained; });
}

void Scheduler::report(Sequence& sequence, EngineEvent event) {
  event.request = sequence.id;
  event.cached_tokens = sequence.cached_tokens.value_or(0);
  if (!sequence.scoring()) event.prompt_logprobs = std::exchange(sequence.prompt_logprobs, {});
  events_.push_back(std::move(event));
}

void Scheduler::end(Sequence& sequence, EngineEvent event) {
  const RequestId id = sequence.id;
  report(sequence, std::move(event));
  if (sequence.table) give_up(sequence, true);
  sequence.ended = true;
  sequence.seen_slot.reset();
  sequence.offset_slot.reset();
  sequence.draft_text.reset();
  waiting_.erase(id);
  running_.erase(id);
}

std::int64_t Scheduler::regime_of(const Sequence& sequence) const {
  // A text that cannot be cut shares nothing with one of another length.
  return can_cut(sequence) ? rules_.regime(sequence.length())
                           : std::numeric_limits<std::int64_t>::min() + sequence.length();
}

std::int64_t Scheduler::chunk_of(const Sequence& sequence) const {
  if (!can_cut(sequence)) return sequence.rows_left();
  const std::int64_t rows = std::min({sequence.rows_left(), sequence.options.prefill_chunk, rules_.step_rows});
  return unbroken(sequence, sequence.scoring() ? std::min(rows, rules_.scoring_rows) : rows);
}

void Scheduler::restore(Sequence& sequence) {
  sequence.regime = regime_of(sequence);
  // The last token is always computed, for its logits, and so are the rows that have yet to be scored.
  const std::int64_t reusable = sequence.scoring() ? sequence.scored : std::ssize(sequence.tokens) - 1;
  sequence.checkpoints.clear();
  cache_.restore(sequence,
                 sequence.text().first(rules_.caches && can_cut(sequence) ? static_cast<std::size_t>(reusable) : 0));
  while (const PromptEmbeddings* broken = sequence.broken_at(sequence.table->length))
    cache_.restore(sequence, sequence.text().first(static_cast<std::size_t>(broken->start)));
  if (!rules_.caches || !can_cut(sequence)) sequence.checkpoints.clear();
  sequence.computed = sequence.table->length;
}

/// Makes room for a step up to `end`. It leaves its recurrent states in other slots than the one that it starts from,
/// so that it can be taken back. Those of the step before are no longer needed for that, even if it is still running.
bool Scheduler::reserve(Sequence& sequence, std::int64_t end, bool urgent) {
  PageTable& table = *sequence.table;
  std::erase_if(table.states, [&](const auto& state) {
    return state.first > table.length || (state.first < table.length && !sequence.checkpoints.contains(state.first));
  });
  if (!tables_.reserve(table, end, sequence.length(), urgent) || !tables_.add_state(table, end, urgent)) return false;
  for (const std::int64_t position : sequence.checkpoints) {
    // It can do without, but an older text is worth less.
    if (position > table.length && position < end && !tables_.add_state(table, position, false) && cache_.shed())
      tables_.add_state(table, position, false);
  }
  return true;
}

void Scheduler::give_up(Sequence& sequence, bool trusted) {
  tables_.trim(*sequence.table, sequence.computed);
  if (!trusted) cache_.withdraw(sequence);
  if (trusted && rules_.caches) cache_.offer(sequence, true);
  sequence.table.reset();
  sequence.plain.reset();
}

/// Whether another prompt is about to compute a page that this one could then take from the cache.
bool Scheduler::awaits_prefix(const Sequence& sequence, std::span<const Sequence* const> prefilling) const {
  if (!rules_.caches || !cache_.shares_at_once() || sequence.scoring()) return false;
  const Tokens text = sequence.text().first(sequence.tokens.size() - 1);
  return std::ranges::any_of(prefilling, [&](const Sequence* other) {
    return shared_start(text, other->text()) / page_tokens > other->computed / page_tokens &&
           other->regime == regime_of(sequence);
  });
}

void Scheduler::admit() {
  std::vector<const Sequence*> prefilling;
  for (const auto& [id, sequence] : running_) {
    if (sequence->computed < sequence->prompt_size) prefilling.push_back(sequence.get());
  }
  auto next = waiting_.begin();
  for (std::int64_t places = rules_.max_sequences - std::ssize(running_); places > 0 && next != waiting_.end();
       --places) {
    Sequence& sequence = *next++->second;
    if (awaits_prefix(sequence, prefilling)) continue;
    restore(sequence);
    while (!reserve(sequence, sequence.computed + chunk_of(sequence), false) && !running_.empty()) {
      if (cache_.shed()) continue;
      sequence.table.reset();
      sequence.plain.reset();
      return;
    }
    if (!sequence.cached_tokens) sequence.cached_tokens = sequence.computed;
    prefilling.push_back(&sequence);
    running_.insert(waiting_.extract(sequence.id));
  }
}

std::vector<Batch::Entry> Scheduler::choose() const {
  std::vector<Batch::Entry> entries;
  for (const auto& [id, sequence] : running_) {
    if (sequence->lacks_mask() && sequence->drawing == 0) continue;
    if (wants_tokens(*sequence) && sequence->regime == regime_of(*sequence))
      entries.push_back({sequence, sequence->table->length, chunk_of(*sequence), false});
  }
  if (entries.empty()) return entries;
  // The one that has waited longest leads, and those join it that can.
  const Batch::Entry leader =
      std::ranges::min(entries, {}, [](const auto& entry) { return entry.sequence->last_step; });
  if (!rules_.can_share || leader.sequence->suspect) return {leader};
  std::erase_if(entries, [&](const Batch::Entry& entry) {
    return entry.sequence->suspect || entry.sequence->regime != leader.sequence->regime;
  });

  std::vector<Batch::Entry*> prompts;
  for (Batch::Entry& entry : entries) {
    if (entry.sequence->rows_left() > 1) prompts.push_back(&entry);
  }
  if (prompts.empty()) return entries;
  const std::int64_t decoding = std::ssize(entries) - std::ssize(prompts);
  std::int64_t budget = std::max(rules_.step_rows - decoding, std::min(rules_.step_rows, page_tokens));
  if (std::ranges::any_of(prompts, [](const Batch::Entry* entry) { return entry->sequence->scoring(); }))
    budget = std::min(budget, rules_.scoring_rows);
  // The shortest go first, but a quarter of the rows is kept for the oldest, which they could otherwise starve.
  const Batch::Entry* oldest = prompts[0];
  std::int64_t kept = std::min(oldest->rows, (budget + 3) / 4);
  std::ranges::stable_sort(prompts, {}, [](const Batch::Entry* entry) { return entry->sequence->rows_left(); });
  for (Batch::Entry* entry : prompts) {
    // Rows that look ahead may have overdrawn the budget.
    if (entry == oldest) budget = std::max(budget, std::exchange(kept, 0));
    budget -= entry->rows = unbroken(*entry->sequence, std::clamp<std::int64_t>(budget - kept, 0, entry->rows));
  }
  std::erase_if(entries, [](const Batch::Entry& entry) { return entry.rows == 0; });
  return entries;
}

Batch Scheduler::next(bool ahead) {
  for (const auto& [id, sequence] : running_) {
    if (sequence->drawing > 0 || sequence->regime == regime_of(*sequence)) continue;
    give_up(*sequence, true);
    restore(*sequence);
  }
  admit();
  Batch batch;
  for (Batch::Entry& entry : choose()) {
    Sequence& sequence = *entry.sequence;
    while (sequence.table && !reserve(sequence, entry.past + entry.rows, running_.size() == 1)) {
      if (ahead) return {};
      if (cache_.shed()) continue;
      if (running_.size() > 1) {
        auto youngest = running_.extract(std::prev(running_.end()));
        give_up(*youngest.mapped(), true);
        waiting_.insert(std::move(youngest));
        ++preemptions_;
      } else if (const std::int64_t half = unbroken(sequence, entry.rows / 2);
                 half > 0 && half < entry.rows && can_cut(sequence)) {
        // Behind a window, a smaller chunk needs fewer pages.
        entry.rows = half;
      } else {
        end(sequence, {.end = End::failed, .error = rules_.shortage(sequence.length())});
      }
    }
    if (!sequence.table) continue;
    entry.draws = entry.past + entry.rows == sequence.length();
    entry.first_scored = std::max(entry.past, sequence.scored);
    entry.scored_rows =
        std::max<std::int64_t>(std::min(entry.past + entry.rows, sequence.rows_to_score()) - entry.first_scored, 0);
    batch.draws_later = batch.draws_later || (sequence.constrained && sequence.drawing > 0);
    batch.text_length = std::max(batch.text_length, sequence.length());
    batch.entries.push_back(std::move(entry));
  }
  return batch;
}

std::int64_t Scheduler::draft_room(const Sequence& sequence, std::int64_t most) const {
  const std::int64_t length = sequence.length();
  // The step gives one token more than it has drafts.
  const std::int64_t wanted = sequence.options.max_new_tokens - (length - sequence.prompt_size) - 1;
  most = std::min({most, wanted, sequence.options.prefill_chunk - 1, rules_.longest_cut - length});
  std::int64_t room = 0;
  while (room < most && rules_.regime(length + room + 1) == sequence.regime) ++room;
  return room;
}

void Scheduler::add_draft(Batch& batch, Sequence& sequence, std::vector<Token> draft) {
  const std::int64_t end = sequence.length() + std::ssize(draft);
  if (!tables_.reserve(*sequence.table, end, end, false)) return;
  // The text may go on after any of its tokens.
  for (std::int64_t position = sequence.length() + 1; position <= end; ++position) {
    if (!tables_.add_state(*sequence.table, position, false)) return;
  }
  Batch::Entry& entry =
      *std::ranges::find(batch.entries, sequence.id, [](const auto& own) { return own.sequence->id; });
  entry.rows += std::ssize(draft);
  entry.draft = std::move(draft);
  batch.text_length = std::max(batch.text_length, end);
}

void Scheduler::queued(const Batch& batch) {
  ++steps_;
  std::int32_t slot = 0;
  for (const Batch::Entry& entry : batch.entries) {
    Sequence& sequence = *entry.sequence;
    sequence.table->length += entry.rows;
    sequence.last_step = steps_;
    sequence.suspect = false;
    computed_tokens_ += entry.rows;
    if (entry.draws) ++sequence.drawing, sequence.drawn_slot = slot++;
  }
}

void Scheduler::drop_unmasked(Batch& batch) {
  for (Batch::Entry& entry : batch.entries) {
    Sequence& sequence = *entry.sequence;
    entry.void_draw = entry.draws && (sequence.ended || sequence.lacks_mask());
    if (!entry.void_draw || sequence.ended) continue;
    sequence.table->length = entry.past;
    --sequence.drawing;
    ++late_masks_;
  }
}

void Scheduler::take_back(Batch& batch) {
  std::erase_if(batch.entries, [](const Batch::Entry& entry) { return entry.void_draw || entry.sequence->ended; });
  for (const Batch::Entry& entry : batch.entries) {
    entry.sequence->table->length = entry.past;
    if (entry.draws) --entry.sequence->drawing;
  }
}

void Scheduler::take_token(Sequence& sequence, Token token, std::optional<TokenLogprobs> logprobs) {
  sequence.tokens.push_back(token);
  if (!sequence.keys.empty()) sequence.keys.push_back(token);
  sequence.mask.clear();
  if (sequence.only_scores) return end(sequence, {.end = End::length});
  EngineEvent event{.token = token, .logprobs = std::move(logprobs)};
  if (std::ssize(sequence.answer()) == sequence.options.max_new_tokens) event.end = End::length;
  if (std::ranges::count(sequence.options.stop_tokens, token) > 0) event.end = End::stop_token;
  if (event.end) return end(sequence, std::move(event));
  report(sequence, std::move(event));
}

void Scheduler::complete(const Batch::Entry& entry, std::span<const std::int32_t> tokens,
                         std::span<TokenLogprobs> logprobs) {
  Sequence& sequence = *entry.sequence;
  const auto scores = logprobs.first(static_cast<std::size_t>(entry.scored_rows));
  const auto fail = [&](const std::exception_ptr& error) {
    give_up(sequence, false);
    end(sequence, {.end = End::failed, .error = error});
  };
  const auto keep_rows = [&](std::int64_t count) {
    sequence.computed = entry.past + count;
    if (rules_.caches) cache_.offer(sequence, false);
    if (rules_.slides) tables_.slide(*sequence.table, sequence.computed);
  };
  if (!tokens.empty() && tokens[0] < 0) return fail(no_token(sequence, tokens[0]));
  if (const std::exception_ptr error = no_score(entry, scores)) return fail(error);
  std::ranges::move(scores, back_inserter(sequence.prompt_logprobs));
  sequence.scored += entry.scored_rows;
  if (!entry.draws) return keep_rows(entry.rows);

  --sequence.drawing;
  // A row of the draft counts only once the token before it has proved to be its own.
  for (std::size_t i = 0; i < tokens.size() && (i == 0 || tokens[i - 1] == entry.draft[i - 1]); ++i) {
    if (tokens[i] < 0) return fail(no_token(sequence, tokens[i]));
    keep_rows(entry.rows - std::ssize(entry.draft) + static_cast<std::int64_t>(i));
    take_token(sequence, tokens[i],
               sequence.options.logprobs ? std::optional(std::move(logprobs[scores.size() + i])) : std::nullopt);
    if (sequence.ended) return;
  }
  if (!entry.draft.empty()) sequence.table->length = sequence.computed;
}

void Scheduler::completed(const Batch& batch, std::span<const std::int32_t> drawn,
                          std::vector<TokenLogprobs> logprobs) {
  auto next = drawn.begin();
  auto next_logprobs = logprobs.begin();
  for (const Batch::Entry& entry : batch.entries) {
    const auto tokens = std::exchange(next, next + entry.draw_count());
    if (entry.void_draw) continue;
    const std::int64_t scored = entry.scored_rows + (entry.sequence->options.logprobs ? entry.draw_count() : 0);
    const auto own = std::exchange(next_logprobs, next_logprobs + scored);
    if (!entry.sequence->ended) complete(entry, {tokens, next}, {own, next_logprobs});
  }
}

void Scheduler::failed(const Batch& batch, const std::exception_ptr& error, bool intact) {
  for (const Batch::Entry& entry : batch.entries) entry.sequence->suspect = true;
  if (batch.entries.size() != 1) return;
  Sequence& sequence = *batch.entries[0].sequence;
  give_up(sequence, intact);
  end(sequence, {.end = End::failed, .error = error});
}

void Scheduler::lost(const std::exception_ptr& error) {
  for (const Sequences* list : {&running_, &waiting_}) {
    while (!list->empty()) {
      Sequence& sequence = *list->begin()->second;
      if (sequence.table) give_up(sequence, false);
      end(sequence, {.end = End::failed, .error = error});
    }
  }
}

void Scheduler::count(EngineStatistics& statistics) const {
  statistics.running = std::ssize(running_);
  statistics.waiting = std::ssize(waiting_);
  statistics.steps = steps_;
  statistics.computed_tokens = computed_tokens_;
  statistics.preemptions = preemptions_;
  statistics.late_masks = late_masks_;
}

}  // namespace nibble::llm
