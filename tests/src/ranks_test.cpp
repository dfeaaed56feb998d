// What needs no second process. tests/python/test_ranks.py runs the rest under mpirun.
#include "src/ranks/agreement.hpp"
#include "src/ranks/balancer.hpp"
#include "src/ranks/messages.hpp"
#include "src/ranks/routes.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using namespace ranks;

/// The parts that each rank's array has for rank `to`, as that rank receives them.
template <class T>
std::pair<Segments, std::vector<T>> delivered(const std::vector<std::pair<Segments, std::vector<T>>>& sent, int to) {
  std::vector<int> counts;
  for (const auto& [segments, items] : sent) counts.push_back(segments.parts.counts[to]);
  const Segments received(counts, to);
  std::vector<T> all(received.total);
  for (std::size_t from = 0; from < sent.size(); ++from) {
    std::copy_n(sent[from].second.begin() + sent[from].first.parts.firsts[to], counts[from],
                all.begin() + received.parts.firsts[from]);
  }
  return {received, all};
}

TEST(Routes, BringEverySlotToItsExpertAndBack) {
  /// A row is its rank and token, and a result adds the expert that it met.
  using Row = std::array<std::int64_t, 3>;
  Random random(1);
  for (int round = 0; round < 200; ++round) {
    const int size = static_cast<int>(random.integer(1, 7));
    const std::int64_t experts = random.integer(1, 20);
    const std::int64_t top_k = random.integer(1, 8);
    std::vector<std::vector<std::int32_t>> chosen(size);
    std::vector<Departures> departures;
    std::vector<std::pair<Segments, std::vector<Row>>> rows, results;
    std::vector<std::pair<Segments, std::vector<Slot>>> slots;
    for (int rank = 0; rank < size; ++rank) {
      chosen[rank].resize(random.integer(0, 5) * top_k);
      for (std::int32_t& expert : chosen[rank]) expert = static_cast<std::int32_t>(random.integer(-1, experts - 1));
      const Departures& own = departures.emplace_back(chosen[rank], top_k, experts, rank, size);
      ASSERT_LE(own.rows.total, size * std::ssize(chosen[rank]) / top_k) << "a row goes once to a rank";
      slots.emplace_back(own.slots, own.listed);
      rows.emplace_back(own.rows, std::vector<Row>());
      for (const std::int32_t token : own.tokens) rows.back().second.push_back({rank, token, -1});
    }
    for (int rank = 0; rank < size; ++rank) {
      const auto [row_segments, arrived] = delivered(rows, rank);
      const auto [slot_segments, listed] = delivered(slots, rank);
      const std::int64_t first = first_expert(experts, rank, size);
      const Arrivals arrivals(row_segments, slot_segments, listed, first_expert(experts, rank + 1, size) - first);
      std::vector<Row> sorted;
      for (std::size_t expert = 0; expert < arrivals.counts.size(); ++expert) {
        for (std::int64_t i = 0; i < arrivals.counts[expert]; ++i) {
          ASSERT_EQ(arrivals.experts[sorted.size()], expert);
          sorted.push_back(arrived.at(arrivals.sources[sorted.size()]));
          sorted.back()[2] = first + static_cast<std::int64_t>(expert);
        }
      }
      ASSERT_TRUE(std::ranges::is_sorted(sorted, {}, [](const Row& row) { return Row{row[2], row[0], row[1]}; }));
      results.emplace_back(arrivals.slots, std::vector<Row>());
      for (const std::int32_t place : arrivals.places) results.back().second.push_back(sorted.at(place));
    }
    for (int rank = 0; rank < size; ++rank) {
      const std::vector<Row> back = delivered(results, rank).second;
      for (std::int64_t i = 0; i < std::ssize(chosen[rank]); ++i) {
        const std::int32_t place = departures[rank].places[i];
        ASSERT_EQ(place == no_row, chosen[rank][i] == -1);
        if (place == no_row) continue;
        ASSERT_EQ(back.at(place), (Row{rank, i / top_k, chosen[rank][i]}));
      }
    }
  }
}

TEST(Routes, RefuseWhatIsNoExpert) {
  for (const std::int32_t expert : {-2, 5}) {
    EXPECT_THAT(error_of([&] {
                  Departures(std::array{0, 1, 2, expert}, 2, 5, 0, 2);
                }),
                HasSubstr(fmt::format("token 1 has expert {}; there are 5", expert)));
  }
}

TEST(Balancer, EvensTheLoadAndKeepsAConversationOnItsRank) {
  Balancer balancer(3, 4);
  const auto text = [](std::int64_t token, std::size_t length) { return Integers(length, token); };
  for (const int rank : {0, 1, 2}) EXPECT_EQ(balancer.add(text(rank, 40)), rank);
  for (const int rank : {0, 1, 2}) balancer.remove(rank);
  EXPECT_EQ(balancer.add(text(2, 100)), 2);
  EXPECT_EQ(balancer.add(text(2, 100)), 2);
  EXPECT_EQ(balancer.add(text(2, 100)), 0) << "rank 2 has two more than the others";
  EXPECT_EQ(balancer.add(text(1, 31)), 1) << "less than a page is no reason";

  Balancer narrow(2, 1);
  EXPECT_EQ(narrow.add(text(7, 64)), 0);
  EXPECT_EQ(narrow.add(text(7, 64)), 1) << "it would wait on rank 0";
}

TEST(RankMessages, KeepRequestsAndEvents) {
  StepOrder order{.engine = 3, .living = {1, 3}, .options = {.step_rows = 7, .draft = {.lookup = true, .tokens = 2}}};
  GenerationOptions options{.stop_tokens = {4}, .temperature = 0.7F, .seed = ~0ULL, .logprobs = 0};
  options.logit_bias = {{5, -INFINITY}, {6, 0.1F}};
  options.embeddings = {{1, floats({1, 2}, {3, 4}), {}, LookAhead::in_windows}};
  order.added = {{9, {1, 1LL << 40}, options, {0xffffffff, 1}}};
  const auto sent = from_message<StepOrder>(to_message(order));
  EXPECT_EQ(to_message(sent), to_message(order));
  EXPECT_EQ(sent.options.draft.tokens, 2);
  const auto& [id, prompt, got, mask] = sent.added.at(0);
  EXPECT_EQ(std::tie(id, prompt, mask), std::tie(order.added[0].id, order.added[0].prompt, order.added[0].mask));
  EXPECT_EQ(std::tie(got.temperature, got.seed, got.logit_bias, got.logprobs, got.prompt_logprobs),
            std::tie(options.temperature, options.seed, options.logit_bias, options.logprobs, options.prompt_logprobs));
  EXPECT_THAT(got.embeddings.at(0).rows.to_floats(), ElementsAre(3, 4));
  EXPECT_FALSE(got.embeddings[0].positions);
  EXPECT_EQ(got.embeddings[0].look_ahead, LookAhead::in_windows);

  StepReply reply{.statistics = {.steps = 11}};
  reply.events = {{.request = 9, .token = 0, .logprobs = TokenLogprobs{0, -1.5F, {{2, -0.25F}}}},
                  {.end = EngineEvent::End::failed, .error = std::make_exception_ptr(OutOfMemory("no \xff room"))}};
  const auto back = from_message<StepReply>(to_message(reply));
  EXPECT_EQ(back.statistics.steps, 11);
  EXPECT_EQ(back.events.at(0).token, 0);
  EXPECT_FALSE(back.events[0].end || back.events[0].error);
  EXPECT_EQ(back.events[0].logprobs->top, reply.events[0].logprobs->top);
  EXPECT_THROW(std::rethrow_exception(back.events.at(1).error), OutOfMemory);
  EXPECT_EQ(error_of([&] { std::rethrow_exception(back.events[1].error); }), "no \xff room");
}

}  // namespace
}  // namespace nibble::test
