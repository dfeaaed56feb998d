#include "src/llm/draft/draft_model.hpp"

#include <list>

#include "base/fail.hpp"
#include "src/llm/engine.hpp"
#include "src/llm/snapshots.hpp"

namespace nibble::llm {
namespace {

/// Models of one family pad their vocabulary differently, as Qwen2.5's do to 151,936 and 152,064.
constexpr std::int64_t most_padding = 1024;
/// The texts of ended sequences that stay, for a conversation's next turn.
constexpr std::int64_t most_idle_texts = 8;

/// Each draft is a short request to an engine of the small model. It has its sequence's seed, and so the same Gumbel
/// noise: where the two models nearly agree on a distribution, they draw the same token.
///
/// It is that engine's cache too. A sequence holds on to its text's pages, which the prefix tree would have it copy for
/// every draft.
class DraftModel final : public Drafter, TextCache {
 public:
  DraftModel(const CompiledModel& model, std::int64_t vocabulary)
      : request_(model.create_infer_request()),
        engine_(request_, {.max_sequences = most_drafted_rows}, this),
        vocabulary_(std::min(vocabulary, engine_.feed().vocabulary())) {
    require_drafts(engine_.network().program(), "the draft model");
    if (engine_.network().program().kv().state_bytes() > 0)
      fail("the draft model has recurrent layers, which cannot take a rejected draft back. Draft by lookup instead");
    if (std::abs(vocabulary - engine_.feed().vocabulary()) > most_padding) {
      fail("the draft model has {} tokens and the model {}. They need the same tokenizer", engine_.feed().vocabulary(),
           vocabulary);
    }
  }

  std::vector<double> chances(Sequence& /*sequence*/, std::int64_t most) override {
    std::vector<double> chances;
    for (double chance = 1; std::ssize(chances) < most;) chances.push_back(chance *= rate_.chance());
    return chances;
  }

  std::vector<std::vector<Token>> draft(std::span<const Wish> wishes) override {
    std::vector<std::vector<Token>> drafts(wishes.size());
    std::map<RequestId, std::vector<Token>*> outputs;
    for (std::size_t i = 0; i < wishes.size(); ++i) {
      if (const auto request = add(wishes[i])) outputs[*request] = &drafts[i];
    }
    while (!engine_.idle()) {
      for (const EngineEvent& event : engine_.step()) {
        if (event.token) outputs.at(event.request)->push_back(known(*event.token));
      }
    }
    owners_.clear();
    return drafts;
  }

  void judged(std::int64_t drafted, std::int64_t accepted) override {
    for (std::int64_t i = 0; i < std::min(drafted, accepted + 1); ++i) rate_.add(i < accepted);
  }
  void doubt() override { rate_.doubt(); }

 private:
  using Text = std::shared_ptr<KeptText>;

  static bool is_idle(const Text& text) { return text.use_count() == 1; }
  /// Any token will do in place of one that only one of the models has.
  Token known(Token token) const { return token < vocabulary_ ? token : 0; }

  std::optional<RequestId> add(const Wish& wish) {
    const GenerationOptions& own = wish.sequence->options;
    GenerationOptions options{wish.tokens, {}, own.temperature, own.top_k, own.top_p, own.repetition_penalty, own.seed};
    options.min_p = own.min_p;
    options.logit_bias = {own.logit_bias.begin(), own.logit_bias.lower_bound(vocabulary_)};
    std::vector<Token> text = wish.sequence->tokens;
    for (Token& token : text) token = known(token);
    try {
      return owners_.emplace(engine_.add(text, options), wish.sequence).first->first;
    } catch (const OutOfMemory&) {
      return std::nullopt;
    }
  }

  std::int64_t reusable(const Text& kept, Tokens text, std::int64_t regime) const {
    return reusable_tokens(*kept, text, regime, engine_.network(), request_.impl().pages->tables);
  }

  /// The idle text that has the most of this one, or a new one.
  Text adopt(Tokens text, std::int64_t regime) {
    const auto worth = [&](const Text& kept) { return is_idle(kept) ? reusable(kept, text, regime) : 0; };
    if (const auto best = std::ranges::max_element(texts_, {}, worth); best != texts_.end() && worth(*best) > 0) {
      texts_.splice(texts_.end(), texts_, best);
      return texts_.back();
    }
    while (std::ranges::count_if(texts_, is_idle) >= most_idle_texts) shed();
    const auto table = std::make_shared<PageTable>(request_.impl().pages->tables);
    return texts_.emplace_back(std::make_shared<KeptText>(KeptText{{}, regime, table}));
  }

  void restore(Sequence& sequence, Tokens text) override {
    Text& kept = owners_.at(sequence.id)->draft_text;
    if (!kept) kept = adopt(text, sequence.regime);
    rewind(*kept, reusable(kept, text, sequence.regime), engine_.network(), request_.impl().pages->tables);
    kept->regime = sequence.regime;
    sequence.table = kept->table;
  }

  void offer(Sequence& sequence, bool /*last*/) override {
    std::vector<Token>& kept = owners_.at(sequence.id)->draft_text->tokens;
    const Tokens added = sequence.computed_text().subspan(kept.size());
    kept.insert(kept.end(), added.begin(), added.end());
  }

  void withdraw(Sequence& sequence) override { owners_.at(sequence.id)->draft_text->tokens.clear(); }

  bool shed() override {
    const auto oldest = std::ranges::find_if(texts_, is_idle);
    if (oldest == texts_.end()) return false;
    texts_.erase(oldest);
    return true;
  }

  InferRequest request_;
  /// The least recently adopted first.
  std::list<Text> texts_;
  /// Whom each of the engine's requests drafts for.
  std::map<RequestId, Sequence*> owners_;
  Engine::Impl engine_;
  std::int64_t vocabulary_;
  HitRate rate_{0.75};
};

}  // namespace

std::unique_ptr<Drafter> make_draft_model(const CompiledModel& model, std::int64_t vocabulary) {
  return std::make_unique<DraftModel>(model, vocabulary);
}

}  // namespace nibble::llm
