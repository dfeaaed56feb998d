// What is drafted and when, without a device.
#include "src/llm/draft/lookup.hpp"
#include "src/llm/draft/planner.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

Integers looked_up(const Integers& text, std::size_t count) {
  llm::TextIndex index;
  index.extend(text, 0);
  return index.continuation(text, count);
}

TEST(Lookup, ContinuesTheLongestMatch) {
  EXPECT_THAT(looked_up({1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 8, 1, 2, 3, 4}, 3), ElementsAre(5, 6, 9));
  EXPECT_THAT(looked_up({3, 4, 5, 9, 3, 4, 7, 8, 3, 4}, 2), ElementsAre(7, 8));
  EXPECT_THAT(looked_up({9, 1, 2, 1, 2}, 5), ElementsAre(1, 2, 1, 2, 1));
  EXPECT_THAT(looked_up({1, 2, 3, 2}, 3), ElementsAre());
  EXPECT_THAT(looked_up({1}, 3), ElementsAre());
}

TEST(Lookup, LearnsThatItsMatchesLeadNowhere) {
  Integers text;
  for (std::int64_t other = 10; other < 60; ++other) text.insert(text.end(), {other, 1, 2});
  llm::TextIndex as_answer;
  llm::TextIndex as_prompt;
  as_answer.extend(text, 0);
  as_prompt.extend(text, std::ssize(text));
  EXPECT_LT(as_answer.chances(1).at(0), 0.05);
  EXPECT_GT(as_prompt.chances(1).at(0), 0.2);
}

/// One sequence on a made-up device, whose plain step takes a second, with a draft model as the Speculator drives it.
struct Simulation {
  /// For 2, 4 and 8 rows.
  std::array<double, 3> step_seconds;
  double draft_seconds;
  llm::DraftPlanner planner{true};
  llm::HitRate rate{0.75};
  Random random{1};

  /// The tokens a second, where each draft token is right so many times in a hundred.
  double speed(std::int64_t tokens, std::int64_t percent) {
    double seconds = 0;
    std::int64_t made = 0;
    while (made < tokens) {
      std::vector<double> chances;
      for (int i = 1; i <= 7; ++i) chances.push_back(std::pow(rate.chance(), i));
      const std::int64_t drafted = planner.plan({&chances, 1})[0];
      std::int64_t accepted = 0;
      while (accepted < drafted && random.integer(0, 99) < percent) ++accepted;
      for (std::int64_t i = 0; i < std::min(drafted, accepted + 1); ++i) rate.add(i < accepted);
      const double noise = 1 + 0.01 * static_cast<double>(random.integer(-5, 5));
      const double step = noise * (drafted == 0 ? 1 : step_seconds.at(drafted == 1 ? 0 : drafted <= 3 ? 1 : 2));
      const double drafting = draft_seconds * static_cast<double>(drafted);
      if (planner.record({1, drafted, drafted, accepted, drafting, step})) rate.doubt();
      seconds += step + drafting, made += 1 + accepted;
    }
    return static_cast<double>(made) / seconds;
  }
};

TEST(DraftPlanner, LosesUnderThreePercentWhateverDraftsCost) {
  for (const auto& steps : {std::array{1.05, 1.1, 1.2}, {2.0, 2.0, 2.1}, {1.8, 3.5, 7.0}}) {
    for (const double draft_seconds : {0.0, 0.1, 0.4, 1.0}) {
      for (const std::int64_t percent : {0, 20, 40, 60, 80, 100})
        EXPECT_GT((Simulation{steps, draft_seconds}.speed(2000, percent)), 0.97)
            << steps[0] << ", " << draft_seconds << ", " << percent;
    }
  }
}

TEST(DraftPlanner, GetsMostOfTheGainAndFollowsTheText) {
  // The best fixed length gives 3.0 tokens a second in the first case, and 2.3 in the second.
  Simulation cheap_rows{{1.05, 1.1, 1.2}, 0.1};
  EXPECT_GT(cheap_rows.speed(3000, 90), 2.7);
  EXPECT_GT((Simulation{{2.0, 2.0, 2.1}, 0.05}.speed(3000, 90)), 2.0);
  EXPECT_GT(cheap_rows.speed(2000, 0), 0.97);
  EXPECT_GT(cheap_rows.speed(3000, 90), 2.2);
}

TEST(DraftPlanner, GivesTheRowsToTheLikeliestDrafts) {
  llm::DraftPlanner planner(true);
  const std::vector<std::vector<double>> chances{{0.1}, {0.9, 0.8, 0.7}, {}, {0.6, 0.05}};
  EXPECT_THAT(planner.plan(chances), ElementsAre(0, 0, 0, 0));
  for (const double seconds : {60.0, 1.0}) planner.record({4, 0, 0, 0, 0, seconds});
  EXPECT_THAT(planner.plan(chances), ElementsAre(0, 3, 0, 1));
}

}  // namespace
}  // namespace nibble::test
