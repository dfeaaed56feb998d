// The scheduler and the page tables, on a made-up device.
#include "src/llm/scheduler.hpp"

#include <deque>

#include "base/arithmetic.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using End = EngineEvent::End;
using llm::page_tokens;

/// A model whose "key" for a token is a hash of the text up to it, under the text's regime. Each step checks that the
/// pages hold the keys that its queries see, and the next token follows from the last key.
class FakeDevice : public llm::PageStore {
 public:
  FakeDevice(const Integers& windows, std::int64_t pages) : windows_(windows), most_(pages), slots_(windows.size()) {}

  std::int64_t grow(std::size_t group, std::int64_t pages, bool /*urgent*/) override {
    slots_[group].resize(std::max<std::size_t>(slots_[group].size(), std::min(pages, most_) * page_tokens));
    return std::ssize(slots_[group]) / page_tokens;
  }
  void copy(std::size_t group, llm::Page from, llm::Page to) override {
    std::copy_n(&slots_[group].at(from * page_tokens), page_tokens, &slots_[group].at(to * page_tokens));
  }
  void hand_over(std::size_t group, llm::Page page) override {
    std::fill_n(&slots_[group].at(page * page_tokens), page_tokens, 0);
  }

  static std::vector<std::uint64_t> keys_of(const Integers& text, std::int64_t regime) {
    std::vector<std::uint64_t> keys;
    std::uint64_t key = regime;
    for (const std::int64_t token : text) keys.push_back(key = (key + token + 1) * 0x9e3779b97f4a7c15U | 1);
    return keys;
  }
  static std::int32_t token_after(const Integers& text, std::int64_t regime) {
    return std::ranges::count(text, poison) > 0 ? -1 : static_cast<std::int32_t>(keys_of(text, regime).back() >> 58);
  }

  std::vector<std::int32_t> run(const llm::Batch& batch) {
    std::vector<std::int32_t> drawn;
    for (const llm::Batch::Entry& entry : batch.entries) {
      const llm::Sequence& sequence = *entry.sequence;
      Integers text = sequence.tokens;
      if (sequence.drawing > 0) text.push_back(drawn_.at(sequence.drawn_slot));
      std::ranges::copy(entry.draft, back_inserter(text));
      const std::vector<std::uint64_t> keys = keys_of(text, sequence.regime);
      for (std::size_t g = 0; g < windows_.size(); ++g) {
        const std::int64_t first = windows_[g] == 0 ? 0 : std::max<std::int64_t>(entry.past + 1 - windows_[g], 0);
        for (std::int64_t i = first; i < entry.past + entry.rows; ++i) {
          std::uint64_t& slot =
              slots_[g].at(sequence.table->pages()[g].at(i / page_tokens) * page_tokens + i % page_tokens);
          if (i >= entry.past) slot = keys[i];
          wrong_keys += slot != keys[i] ? 1 : 0;
        }
      }
      for (const PromptEmbeddings& given : sequence.options.embeddings) {
        for (const std::int64_t edge : {entry.past, entry.past + entry.rows})
          EXPECT_FALSE(given.start < edge && edge < llm::end_of(given)) << "a step parts rows that look ahead";
      }
      for (std::int64_t left = entry.draw_count() - 1; left >= 0; --left)
        drawn.push_back(token_after({text.begin(), text.end() - left}, sequence.regime));
    }
    return drawn_ = drawn;
  }

  /// A token after which the logits are NaN.
  static constexpr std::int64_t poison = 999;
  std::int64_t wrong_keys = 0;

 private:
  Integers windows_;
  std::int64_t most_;
  std::vector<std::vector<std::uint64_t>> slots_;
  std::vector<std::int32_t> drawn_;
};

struct Answer {
  Integers tokens;
  std::optional<End> end;
  std::int64_t cached_tokens = 0;
};

/// Drives them as the engine does, with a step queued ahead.
struct Rig {
  explicit Rig(const Integers& windows, std::int64_t pages, llm::Scheduler::Rules given = {64, 16}, bool bounded = true)
      : rules(with_shortage(std::move(given))), device(windows, pages), tables(device, windows, bounded) {}

  static llm::Scheduler::Rules with_shortage(llm::Scheduler::Rules rules) {
    rules.shortage = [](std::int64_t) { return std::make_exception_ptr(OutOfMemory("no room")); };
    return rules;
  }

  RequestId add(const Integers& prompt, std::int64_t new_tokens, const std::vector<PromptEmbeddings>& embeddings = {}) {
    const GenerationOptions options{.max_new_tokens = new_tokens, .embeddings = embeddings};
    scheduler.add(std::make_shared<llm::Sequence>(llm::Sequence{++last_id, options, prompt}));
    answers[last_id];
    return last_id;
  }

  /// They are right up to a random place.
  void add_drafts(llm::Batch& batch) {
    if (!std::ranges::all_of(batch.entries, &llm::Batch::Entry::decodes)) return;
    for (const llm::Batch::Entry& entry : batch.entries) {
      Integers draft = expected(entry.sequence->tokens, scheduler.draft_room(*entry.sequence, drafts->integer(0, 7)));
      if (const std::int64_t wrong = drafts->integer(0, 7); wrong < std::ssize(draft)) ++draft[wrong];
      drafted += std::ssize(draft);
      scheduler.add_draft(batch, *entry.sequence, draft);
    }
  }

  void queue() {
    const bool ahead = !queued.empty();
    llm::Batch batch = scheduler.next(ahead);
    if (batch.entries.empty()) return;
    if (std::ranges::any_of(batch.entries, [&](const auto& entry) { return entry.sequence->id == unrunnable; })) {
      if (!ahead) scheduler.failed(batch, std::make_exception_ptr(Error("bad")), true);
      return;
    }
    if (drafts && !ahead) add_drafts(batch);
    std::vector<std::int32_t> drawn = device.run(batch);
    scheduler.queued(batch);
    queued.emplace_back(std::move(batch), std::move(drawn));
  }

  void step() {
    if (queued.empty()) queue();
    if (!queued.empty()) {
      if (!queued[0].second.empty() && !queued[0].first.has_drafts() && (!drafts || drafts->integer(0, 1) == 0))
        queue();
      scheduler.completed(queued[0].first, queued[0].second);
      queued.pop_front();
    }
    for (const EngineEvent& event : scheduler.take_events()) {
      Answer& answer = answers.at(event.request);
      EXPECT_FALSE(answer.end) << "request " << event.request << " has news after its end";
      if (event.token) answer.tokens.push_back(*event.token);
      answer.end = event.end;
      answer.cached_tokens = event.cached_tokens;
    }
  }

  EngineStatistics statistics() const {
    EngineStatistics result;
    scheduler.count(result);
    return result;
  }

  void finish() {
    int steps = 0;
    do {
      ASSERT_LT(++steps, 100000) << "it makes no progress";
      step();
    } while (statistics().running + statistics().waiting > 0 || !queued.empty());
    EXPECT_EQ(device.wrong_keys, 0);
    EXPECT_EQ(tables.counts().used, 0) << "pages have leaked";
  }

  const Answer& run(const Integers& prompt, std::int64_t new_tokens) {
    const RequestId id = add(prompt, new_tokens);
    finish();
    return answers.at(id);
  }

  Integers expected(Integers text, std::size_t count) const {
    for (std::size_t i = 0; i < count; ++i) {
      const std::int64_t length = std::ssize(text);
      text.push_back(
          FakeDevice::token_after(text, length <= rules.longest_cut ? rules.regime(length) : INT64_MIN + length));
    }
    return {text.end() - static_cast<std::ptrdiff_t>(count), text.end()};
  }

  llm::Scheduler::Rules rules;
  FakeDevice device;
  llm::PageTables tables;
  llm::PrefixCache cache{tables};
  llm::Scheduler scheduler{tables, cache, rules};
  std::deque<std::pair<llm::Batch, std::vector<std::int32_t>>> queued;
  std::map<RequestId, Answer> answers;
  RequestId last_id = 0, unrunnable = 0;
  std::optional<Random> drafts;
  std::int64_t drafted = 0;
};

Integers text(std::int64_t length, std::uint64_t seed) {
  return Random(seed).tensor(i64, {length}, 0, 63).to_integers();
}

Integers start_of(const Integers& tokens, std::int64_t length, const Integers& then = {}) {
  Integers result(tokens.begin(), tokens.begin() + length);
  result.insert(result.end(), then.begin(), then.end());
  return result;
}

TEST(Scheduler, RandomArrivalsAndCancellationsInTinyPoolsLoseNothing) {
  std::int64_t preemptions = 0;
  std::int64_t cached = 0;
  std::int64_t drafted = 0;
  for (std::uint64_t seed = 0; seed < 220; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Random random(seed);
    const Integers windows = std::array<Integers, 4>{{{0}, {40}, {0, 9}, {1, 64, 0}}}[seed % 4];
    llm::Scheduler::Rules rules{random.integer(1, 100), random.integer(1, 9), seed % 7 != 0};
    if (seed % 14 == 0) rules.longest_cut = random.integer(0, 100);
    if (seed % 3 == 0) rules.regime = [](std::int64_t length) { return length > 70 ? 1 : 0; };
    Rig rig(windows, random.integer(6, 14), rules);
    if (seed >= 150) rig.drafts.emplace(seed);
    std::map<RequestId, std::pair<Integers, std::int64_t>> asked;
    for (int round = 0; round < 120; ++round) {
      if (random.integer(0, 4) == 0) {
        const Integers prompt = start_of(text(120, random.integer(0, 2)), random.integer(0, 120),
                                         text(random.integer(1, 20), random.integer(0, 5)));
        const std::int64_t count = random.integer(0, 50);
        asked[rig.add(prompt, count)] = {prompt, count};
      }
      if (random.integer(0, 14) == 0) rig.scheduler.cancel(random.integer(0, rig.last_id));
      rig.step();
    }
    rig.finish();
    for (const auto& [id, answer] : rig.answers) {
      const auto& [prompt, count] = asked.at(id);
      ASSERT_EQ(answer.tokens, rig.expected(prompt, answer.tokens.size()));
      ASSERT_EQ(answer.end, std::ssize(answer.tokens) == count ? End::length : End::cancelled);
      cached += answer.cached_tokens;
    }
    preemptions += rig.statistics().preemptions, drafted += rig.drafted;
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(cached, 10000);
  EXPECT_GT(drafted, 5000);
}

PromptEmbeddings looking_ahead(std::int64_t start, std::int64_t count) {
  return {start, Tensor(f32, {count, 1}), {}, LookAhead::everywhere};
}

TEST(Scheduler, RowsThatLookAheadShareAStepUnderAnyBudget) {
  std::int64_t preemptions = 0;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Random random(seed);
    Rig rig({0, 40}, random.integer(6, 12), {random.integer(1, 70), random.integer(1, 6)});
    std::map<RequestId, Integers> prompts;
    for (int round = 0; round < 12; ++round) {
      const Integers prompt = start_of(text(99, 1), random.integer(0, 99), text(random.integer(2, 50), round));
      std::vector<PromptEmbeddings> pictures;
      for (std::int64_t start = random.integer(0, 50), count = 0;
           start + (count = random.integer(1, 40)) < std::ssize(prompt); start += count + random.integer(0, 9))
        pictures.push_back(looking_ahead(start, count));
      prompts[rig.add(prompt, 20, pictures)] = prompt;
      rig.step();
    }
    rig.finish();
    for (const auto& [id, prompt] : prompts) ASSERT_EQ(rig.answers.at(id).tokens, rig.expected(prompt, 20));
    preemptions += rig.statistics().preemptions;
  }
  EXPECT_GT(preemptions, 10);
}

TEST(Scheduler, RowsThatLookAheadFailIfTheyDoNotFitTogether) {
  Rig rig({100}, 5, {16, 4});
  const RequestId plain = rig.add(text(300, 1), 1);
  rig.finish();
  const RequestId picture = rig.add(text(300, 2), 1, {looking_ahead(150, 100)});
  rig.finish();
  EXPECT_EQ(rig.answers.at(plain).end, End::length);
  EXPECT_EQ(rig.answers.at(picture).end, End::failed);
}

TEST(Scheduler, APromptReusesExactlyTheStartThatItShares) {
  Rig rig({0}, 100);
  const Integers first = text(150, 1);
  const Integers answer = rig.run(first, 5).tokens;
  rig.run(text(150, 2), 5);
  for (const std::int64_t shared : {1, 31, 32, 33, 100, 149})
    EXPECT_EQ(rig.run(start_of(first, shared, {100 + shared, 7}), 3).cached_tokens, shared);
  EXPECT_EQ(rig.run(first, 1).cached_tokens, 149);
  EXPECT_EQ(rig.run(start_of(first, 150, answer), 1).cached_tokens, 154);
  // The same tokens after another start are other keys.
  EXPECT_EQ(rig.run(Integers(first.begin() + 32, first.end()), 1).cached_tokens, 0);
}

TEST(Scheduler, PromptsThatArriveTogetherComputeTheirSharedStartOnce) {
  Rig rig({0}, 100);
  for (std::int64_t i = 0; i < 6; ++i) rig.add(start_of(text(300, 1), 300, {100 + i}), 2);
  rig.finish();
  EXPECT_LT(rig.statistics().computed_tokens, 302 + 5 * page_tokens);
}

TEST(Scheduler, APageIsNotOfferedBeforeItIsComputed) {
  Rig rig({0}, 100);
  const RequestId id = rig.add(text(200, 1), 4);
  rig.step();
  // Its second chunk has pages, but never runs.
  ASSERT_EQ(rig.scheduler.next(false).entries.size(), 1U);
  rig.scheduler.cancel(id);
  EXPECT_EQ(rig.run(text(200, 1), 4).cached_tokens, 64);
}

TEST(Scheduler, TheLeastRecentlyUsedTextIsEvictedFromItsEnd) {
  Rig rig({0}, 10);
  for (const std::uint64_t seed : {1, 2}) rig.run(text(128, seed), 1);
  EXPECT_EQ(rig.run(start_of(text(128, 1), 128, {7}), 1).cached_tokens, 128);
  rig.run(text(96, 3), 1);
  EXPECT_EQ(rig.run(text(128, 2), 1).cached_tokens, 64);
}

TEST(Scheduler, ALongPromptHoldsUpNeitherTokensNorShortPrompts) {
  Rig rig({0}, 1000);
  const RequestId talking = rig.add(text(5, 1), 1000);
  rig.step();
  const RequestId reading = rig.add(text(5000, 2), 1);
  const RequestId asking = rig.add(text(20, 3), 1);
  for (int i = 0; i < 10; ++i) rig.step();
  EXPECT_EQ(rig.answers[talking].tokens.size(), 11U);
  EXPECT_EQ(rig.answers[asking].end, End::length);
  EXPECT_LE(rig.statistics().computed_tokens, 6 + 10 * 64);
  // Nor do short ones starve it.
  for (int i = 0; i < 400 && !rig.answers[reading].end; ++i) rig.add(text(64, 10 + i), 1), rig.step();
  EXPECT_EQ(rig.answers[reading].end, End::length);
}

TEST(Scheduler, AWindowFreesThePagesBehindIt) {
  Rig rig({50}, 3, {512, 4});
  const Integers prompt = text(1000, 1);
  const Answer& answer = rig.run(prompt, 300);
  EXPECT_EQ(answer.tokens, rig.expected(prompt, 300));
  EXPECT_EQ(rig.run(start_of(prompt, 1000, answer.tokens), 1).cached_tokens, 1299);
}

TEST(Scheduler, AFailureEndsOnlyItsRequestAndEmptiesNoCache) {
  Rig rig({0}, 30);
  rig.run(text(100, 1), 1);
  const RequestId healthy = rig.add(text(40, 2), 30);
  const RequestId not_a_number =
      rig.add(start_of(text(100, 1), 100, start_of(text(90, 3), 90, {FakeDevice::poison})), 5);
  rig.unrunnable = rig.add(text(10, 4), 5);
  rig.finish();
  EXPECT_EQ(rig.answers[healthy].tokens, rig.expected(text(40, 2), 30));
  EXPECT_EQ(rig.answers[not_a_number].end, End::failed);
  EXPECT_EQ(rig.answers[rig.unrunnable].end, End::failed);
  // What the request with NaN computed is not reused, and what it only read is.
  EXPECT_EQ(rig.run(start_of(text(100, 1), 100, text(90, 3)), 1).cached_tokens, 100);
  EXPECT_EQ(rig.run(text(2000, 5), 1).end, End::failed);
}

TEST(Scheduler, WithoutABoundMemoryIsLevelOverManyRequests) {
  Rig rig({0}, 1 << 20, {512, 8}, false);
  Integers sizes;
  for (std::uint64_t round = 0; round < 300; ++round) {
    for (std::uint64_t i = 0; i < 8; ++i) rig.add(text(Random(round + i).integer(1, 200), 8 * round + i), 1);
    rig.finish();
    sizes.push_back(rig.tables.counts().cached + rig.tables.counts().free);
  }
  EXPECT_LE(sizes.back(), sizes[150] + 8 * 7);
  EXPECT_GE(rig.tables.counts().cached, 2048);
}

TEST(PageTables, ATextDeeperThanTheCallStackIsFreed) {
  FakeDevice device({1}, 2);
  llm::PageTables tables(device, {1}, true);
  const Integers tokens(200000 * page_tokens);
  auto table = tables.find(0, {});
  while (table->length < std::ssize(tokens)) {
    ASSERT_TRUE(tables.reserve(*table, table->length + page_tokens, 0, true));
    tables.offer(*table, std::span(tokens).first(table->length += page_tokens), false);
    tables.slide(*table, table->length);
  }
  table.reset();
  EXPECT_EQ(tables.find(0, tokens)->length, std::ssize(tokens));
}

}  // namespace
}  // namespace nibble::test
