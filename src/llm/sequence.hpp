#pragma once

#include <algorithm>
#include <set>

#include "kernel_selector/sample/sample.hpp"
#include "nibble/engine.hpp"
#include "src/llm/page_tables.hpp"

namespace nibble::llm {

/// The values of a sequence's plain variables, which only the device's side looks into.
struct PlainValues;
struct KeptText;
class TextIndex;

inline std::int64_t end_of(const PromptEmbeddings& given) { return given.start + given.rows.get_shape()[0]; }

/// A request as the engine keeps it.
struct Sequence {
  RequestId id;
  GenerationOptions options;
  /// The prompt, and the answer as far as it has reached the host.
  std::vector<Token> tokens;
  std::int64_t prompt_size = std::ssize(tokens);
  /// Empty unless it has embeddings: then `tokens` as EmbeddingKeys has them.
  std::vector<Token> keys = {};
  /// Its options as the sampler takes them.
  selector::Draw draw = {};
  std::string_view sampling_kernel = {};
  /// The further tokens that queued steps are drawing, and the latest one's place among its step's draws.
  std::int64_t drawing = 0;
  std::int32_t drawn_slot = 0;

  /// Null while it waits. The table holds tokens of this regime, of which `computed` are from steps that have ended.
  std::shared_ptr<PageTable> table = {};
  std::int64_t regime = 0, computed = 0;
  /// The numbers of tokens after which its TextCache wants to keep a recurrent state.
  std::set<std::int64_t> checkpoints = {};
  /// Null if the model has none, or if they stay in the network.
  std::shared_ptr<PlainValues> plain = {};
  /// The sampler's rows for its penalties and biases, which it keeps while it is preempted.
  std::shared_ptr<const std::int32_t> seen_slot = {}, offset_slot = {};

  /// Whether each token needs a mask, and the one for the token after `tokens` once it has come.
  bool constrained = false;
  std::vector<std::uint32_t> mask = {};
  /// The prompt's rows whose logits have been scored, and their results until the first event takes them.
  std::int64_t scored = 0;
  std::vector<TokenLogprobs> prompt_logprobs = {};
  /// It runs for those alone, so the token that it draws is dropped.
  bool only_scores = false;

  /// What its Drafter keeps of it: a lookup's index, or its text in a draft model's KV cache.
  std::shared_ptr<TextIndex> index = {};
  std::shared_ptr<KeptText> draft_text = {};

  /// Set when it first runs.
  std::optional<std::int64_t> cached_tokens = {};
  /// The number of the last step that it was in.
  std::int64_t last_step = 0;
  /// A step that it shared has failed, so its next one is its own.
  bool suspect = false;
  bool ended = false;

  /// Counting the tokens that are being drawn.
  std::int64_t length() const { return std::ssize(tokens) + drawing; }
  std::int64_t rows_left() const { return length() - table->length; }
  /// The embeddings that look ahead and would be parted by a step that starts or ends at `position`, if there are any.
  const PromptEmbeddings* broken_at(std::int64_t position) const {
    const auto after = std::ranges::lower_bound(options.embeddings, position, {}, &PromptEmbeddings::start);
    if (after == options.embeddings.begin()) return nullptr;
    const PromptEmbeddings& given = *std::prev(after);
    return given.look_ahead != LookAhead::never && position < end_of(given) ? &given : nullptr;
  }
  bool lacks_mask() const { return constrained && mask.empty() && !ended; }
  /// Each row of the prompt but the last gives the log probability of the token after it.
  std::int64_t rows_to_score() const { return options.prompt_logprobs ? prompt_size - 1 : 0; }
  bool scoring() const { return scored < rows_to_score(); }
  Tokens answer() const { return Tokens(tokens).subspan(static_cast<std::size_t>(prompt_size)); }
  /// What a TextCache knows it by.
  Tokens text() const { return keys.empty() ? tokens : keys; }
  Tokens computed_text() const { return text().first(static_cast<std::size_t>(computed)); }
};

/// What the scheduler has picked for one step.
struct Batch {
  struct Entry {
    std::shared_ptr<Sequence> sequence;
    std::int64_t past, rows;
    /// Its rows reach the end of its text, so that the last one's logits give a token.
    bool draws;
    /// The rows whose logits score the prompt: so many, from this position on.
    std::int64_t scored_rows = 0, first_scored = 0;
    /// The step has been queued, but its row is taken back: it gives no token, though it keeps its slot among the
    /// draws.
    bool void_draw = false;
    /// The tokens of its last rows, if those are a guess. Each gives a token too.
    std::vector<Token> draft = {};

    std::int64_t draw_count() const { return draws ? 1 + std::ssize(draft) : 0; }
    /// It has only the row of an answer's last token, and any draft.
    bool decodes() const { return rows == draw_count() && past >= sequence->prompt_size; }
  };

  std::vector<Entry> entries;
  /// The longest of the whole texts, which are all of one regime.
  std::int64_t text_length = 0;
  /// Some mask depends on a token that is still being drawn, so the model runs first and the sampler later.
  bool draws_later = false;

  bool has_drafts() const {
    return std::ranges::any_of(entries, [](const Entry& entry) { return !entry.draft.empty(); });
  }
};

/// Keeps computed text for later requests.
class TextCache {
 public:
  virtual ~TextCache() = default;
  /// Gives the sequence a table, and plain values, for the longest start of `text` that it has in the sequence's
  /// regime. It may ask for checkpoints.
  virtual void restore(Sequence& sequence, Tokens text) = 0;
  /// Told after each step of what the sequence has computed, and a `last` time before it gives up its table.
  virtual void offer(Sequence& /*sequence*/, bool /*last*/) {}
  /// What the sequence has offered is not to be trusted.
  virtual void withdraw(Sequence& /*sequence*/) {}
  /// Frees some pages that it holds, if it has any.
  virtual bool shed() { return false; }
  /// Whether a sequence's pages serve others while it is still running.
  virtual bool shares_at_once() const { return false; }
};

/// Prefix caching in the pages themselves, for a model whose only state they are.
class PrefixCache final : public TextCache {
 public:
  explicit PrefixCache(PageTables& tables) : tables_(tables) {}
  void restore(Sequence& sequence, Tokens text) override { sequence.table = tables_.find(sequence.regime, text); }
  void offer(Sequence& sequence, bool last) override { tables_.offer(*sequence.table, sequence.computed_text(), last); }
  void withdraw(Sequence& sequence) override { tables_.withdraw(*sequence.table); }
  bool shares_at_once() const override { return true; }

 private:
  PageTables& tables_;
};

}  // namespace nibble::llm
