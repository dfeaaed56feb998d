// Masks, penalties and log probabilities of requests that share an engine.
#include <future>

#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using End = EngineEvent::End;
using Mask = std::vector<std::uint32_t>;
constexpr std::int64_t vocabulary = 1000;

/// A grammar in which each token's remainder by 7 follows from the token before it.
Mask mask_after(std::int64_t last) {
  Mask mask(32);
  for (std::int64_t token = (last / 7 + 1) % 7; token < vocabulary; token += 7) mask[token / 32] |= 1U << token % 32;
  return mask;
}

struct Request {
  Integers prompt;
  GenerationOptions options;
  /// If it is constrained, the steps that each mask takes to come.
  std::optional<int> mask_delay = {};
};

struct Answer {
  Integers tokens;
  std::vector<TokenLogprobs> logprobs, prompt_logprobs;
  std::optional<End> end;
  std::int64_t cached_tokens = 0;
};

/// One request joins at each step.
std::vector<Answer> run(Engine& engine, const std::vector<Request>& requests) {
  std::vector<Answer> answers(requests.size());
  std::map<RequestId, std::size_t> places;
  std::multimap<std::size_t, std::pair<RequestId, Mask>> due;
  for (std::size_t step = 0; step < requests.size() || !engine.idle(); ++step) {
    if (step < requests.size()) {
      const Request& request = requests[step];
      places[engine.add(request.prompt, request.options,
                        request.mask_delay ? mask_after(request.prompt.back()) : Mask())] = step;
    }
    for (const EngineEvent& event : engine.step()) {
      Answer& answer = answers[places.at(event.request)];
      EXPECT_FALSE(answer.end || event.error);
      EXPECT_TRUE(event.prompt_logprobs.empty() || answer.tokens.empty());
      std::ranges::copy(event.prompt_logprobs, back_inserter(answer.prompt_logprobs));
      if (event.token) answer.tokens.push_back(*event.token);
      if (event.logprobs) answer.logprobs.push_back(*event.logprobs);
      answer.end = event.end, answer.cached_tokens = event.cached_tokens;
      if (const auto delay = requests[places.at(event.request)].mask_delay; delay && event.token)
        due.insert({step + *delay, {event.request, mask_after(*event.token)}});
    }
    for (auto [mask, end] = due.equal_range(step); mask != end; ++mask)
      engine.allow(mask->second.first, mask->second.second);
  }
  EXPECT_EQ(engine.statistics().used_pages, 0);
  return answers;
}

void expect_scored(const TokenLogprobs& found, std::int64_t token, std::span<const double> logits, std::size_t top) {
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);
  Floats sorted(logits.begin(), logits.end());
  std::ranges::sort(sorted, std::greater{});
  EXPECT_EQ(found.token, token);
  EXPECT_NEAR(found.logprob, logits[token] - std::log(total), 1e-3);
  ASSERT_EQ(found.top.size(), top);
  for (std::size_t i = 0; i < top; ++i) {
    EXPECT_NEAR(found.top[i].second, sorted[i] - std::log(total), 1e-3);
    EXPECT_NEAR(logits[found.top[i].first], sorted[i], 1e-3);
  }
}

/// Checks a greedy answer against the logits of one plain inference over the whole text.
void expect_right(const Request& request, const Answer& answer) {
  const GenerationOptions& options = request.options;
  ASSERT_EQ(std::ssize(answer.tokens), options.max_new_tokens);
  ASSERT_EQ(answer.logprobs.size(), options.logprobs ? answer.tokens.size() : 0);
  ASSERT_EQ(answer.prompt_logprobs.size(), options.prompt_logprobs ? request.prompt.size() - 1 : 0);
  Integers text = request.prompt;
  std::ranges::copy(answer.tokens, back_inserter(text));
  InferRequest inference = Core().compile_model(tiny_model(), "", exact()).create_infer_request();
  const Floats all = step(inference, integers({1, std::ssize(text)}, text), 0).to_floats();
  const auto row = [&](std::size_t position) { return std::span(all).subspan(position * vocabulary, vocabulary); };
  for (std::size_t i = 0; i < answer.prompt_logprobs.size(); ++i)
    expect_scored(answer.prompt_logprobs[i], text[i + 1], row(i), *options.prompt_logprobs);
  std::map<std::int64_t, int> counts;
  for (std::size_t i = 0; i < answer.tokens.size(); ++i) {
    const std::size_t last = request.prompt.size() + i - 1;
    if (options.logprobs) expect_scored(answer.logprobs[i], answer.tokens[i], row(last), *options.logprobs);
    Floats logits(row(last).begin(), row(last).end());
    for (const auto& [token, count] : counts)
      logits[token] -= options.presence_penalty + count * options.frequency_penalty;
    for (const auto& [token, bias] : options.logit_bias) logits[token] += bias;
    const Mask mask = request.mask_delay ? mask_after(text[last]) : Mask(32, ~0U);
    for (std::int64_t token = 0; token < vocabulary; ++token)
      logits[token] -= (mask[token / 32] >> token % 32 & 1U) != 0 ? 0 : 1e9;
    EXPECT_EQ(answer.tokens[i], std::ranges::max_element(logits) - logits.begin()) << "token " << i;
    ++counts[answer.tokens[i]];
  }
}

CompiledModel compiled(std::optional<std::int64_t> tokens = {}, Options options = exact()) {
  options.buffer_reuse = BufferReuse::poison;
  options.kv_cache_tokens = tokens;
  return Core().compile_model(tiny_model(), "", options);
}

EngineStatistics expect_all_right(const CompiledModel& model) {
  const auto prompt = [&](std::int64_t length) { return bench::random_tokens(model, length, length); };
  const std::map<std::int64_t, float> biases{{5, 30}, {6, 29}, {999, 28}};
  const std::vector<Request> requests{
      {prompt(9), {3}},
      {prompt(30), {20}},
      {prompt(29), {.max_new_tokens = 25, .logprobs = 2}, 0},
      {prompt(27), {.max_new_tokens = 16, .presence_penalty = 1.5F, .frequency_penalty = 2, .logit_bias = biases}},
      {prompt(90), {.max_new_tokens = 4, .logprobs = 0, .prompt_logprobs = 3}},
      {prompt(28), {.max_new_tokens = 8, .frequency_penalty = 9, .logit_bias = biases, .logprobs = 20}, 2},
      {prompt(30), {.max_new_tokens = 0, .prompt_logprobs = 1}}};
  Engine engine(model, {.step_rows = 24});
  const std::vector<Answer> answers = run(engine, requests);
  for (std::size_t i = 0; i < requests.size(); ++i) {
    SCOPED_TRACE(fmt::format("request {}", i));
    expect_right(requests[i], answers[i]);
  }
  return engine.statistics();
}

TEST(RequestOptions, EachRequestKeepsItsOwnInSharedSteps) {
  const EngineStatistics statistics = expect_all_right(compiled());
  EXPECT_GT(statistics.late_masks, 0);
  EXPECT_LT(statistics.steps, 60);
}

TEST(RequestOptions, TheySurvivePreemption) {
  for (const std::int64_t tokens : {96, 128}) EXPECT_GT(expect_all_right(compiled(tokens)).preemptions, 0);

  // The first request needs a second page while the other's prompt is half scored, and then while it is counting
  // tokens.
  const CompiledModel model = compiled(96);
  for (const std::int64_t first_length : {29, 20}) {
    const GenerationOptions options{.max_new_tokens = 20,
                                    .prefill_chunk = 8,
                                    .frequency_penalty = 3,
                                    .logit_bias = {{5, 30}, {6, 29}},
                                    .logprobs = 1,
                                    .prompt_logprobs = 1};
    const std::vector<Request> requests{{bench::random_tokens(model, first_length, first_length), {20}},
                                        {bench::random_tokens(model, 40, first_length + 1), options,
                                         first_length == 29 ? std::optional(0) : std::nullopt}};
    Engine engine(model);
    const std::vector<Answer> answers = run(engine, requests);
    EXPECT_EQ(engine.statistics().preemptions, 1);
    for (std::size_t i = 0; i < requests.size(); ++i) expect_right(requests[i], answers[i]);
  }
}

TEST(RequestOptions, TheyHoldWhereRequestsTakeTurns) { expect_all_right(compiled({}, unfused())); }

TEST(RequestOptions, AMaskInTimeCostsNoStepAndALateOneCostsTheOthersNone) {
  const CompiledModel model = compiled();
  Engine engine(model);
  run(engine, {{{1}, {21}}, {{2}, {19}, 0}});
  EXPECT_EQ(engine.statistics().steps, 21);
  EXPECT_EQ(engine.statistics().late_masks, 0);

  const RequestId stalled = engine.add(Integers{3}, {9}, mask_after(3));
  const RequestId other = engine.add(Integers{4}, {9});
  std::map<RequestId, int> tokens;
  for (int step = 0; step < 9; ++step) {
    for (const EngineEvent& event : engine.step()) ++tokens[event.request];
  }
  EXPECT_EQ(tokens, (std::map<RequestId, int>{{stalled, 1}, {other, 9}}));
  EXPECT_TRUE(engine.step().empty());
  EXPECT_FALSE(engine.idle());
  engine.cancel(stalled);
  EXPECT_EQ(engine.step().at(0).end, End::cancelled);
  EXPECT_TRUE(engine.idle());
}

TEST(RequestOptions, MasksMayComeFromAnotherThread) {
  const CompiledModel model = compiled();
  Engine engine(model);
  const Request request{{8, 9}, {30}, 0};
  const RequestId id = engine.add(request.prompt, request.options, mask_after(9));
  engine.add(Integers{4}, {15});
  Answer answer;
  std::future<void> masking;
  while (!engine.idle()) {
    for (const EngineEvent& event : engine.step()) {
      if (event.request != id) continue;
      answer.tokens.push_back(*event.token);
      masking = std::async(std::launch::async, [&, token = *event.token] { engine.allow(id, mask_after(token)); });
    }
  }
  expect_right(request, answer);
}

TEST(RequestOptions, AScoredPromptTakesNothingFromTheCacheButLeavesItsPages) {
  const CompiledModel model = compiled();
  Engine engine(model);
  const Request scored{bench::random_tokens(model, 70), {.max_new_tokens = 2, .prompt_logprobs = 1}};
  const Request penalised{scored.prompt, {.max_new_tokens = 6, .presence_penalty = 2, .logprobs = 1}};
  for (const auto& [request, cached] : {std::pair{scored, 0}, {scored, 0}, {penalised, 69}}) {
    const Answer answer = run(engine, {request})[0];
    expect_right(request, answer);
    EXPECT_EQ(answer.cached_tokens, cached);
  }
  Generator generator(model);
  generator.generate(scored.prompt, {1});
  const Generation again = generator.generate(scored.prompt, scored.options);
  expect_right(scored, {again.tokens, again.logprobs, again.prompt_logprobs, {}});
}

TEST(RequestOptions, StopTokensWaitForTheLeastLength) {
  const GenerationOptions options{.stop_tokens = {7, 5000}, .logit_bias = {{7, 100}}, .min_new_tokens = 4};
  const Generation answer = Generator(compiled()).generate(Integers{1, 7}, options);
  EXPECT_EQ(answer.tokens.size(), 5U);
  EXPECT_EQ(answer.end, Generation::End::stop_token);
}

TEST(RequestOptions, BadOnesAreNamed) {
  Engine engine(compiled());
  const auto refusal = [&](const GenerationOptions& options, const Mask& mask = {}) {
    return error_of([&] { engine.add(Integers{1}, options, mask); });
  };
  EXPECT_THAT(refusal({.min_p = 1.5F}), HasSubstr("min_p"));
  EXPECT_THAT(refusal({.presence_penalty = NAN}), HasSubstr("presence penalty"));
  EXPECT_THAT(refusal({.frequency_penalty = INFINITY}), HasSubstr("frequency penalty"));
  EXPECT_THAT(refusal({.logit_bias = {{1000, 1}}}), HasSubstr("token 1000"));
  EXPECT_THAT(refusal({.logit_bias = {{1, NAN}}}), HasSubstr("logit_bias of token 1"));
  EXPECT_THAT(refusal({.min_new_tokens = -1}), HasSubstr("min_new_tokens"));
  EXPECT_THAT(refusal({.prompt_logprobs = 21}), HasSubstr("prompt_logprobs must be between 0 and 20"));
  EXPECT_THAT(refusal({}, Mask(31)), HasSubstr("32 words"));
  engine.add(Integers{1}, {}, Mask(32));
  EXPECT_THAT(error_of([&] { std::rethrow_exception(engine.step().at(0).error); }), HasSubstr("ruled out"));
}

}  // namespace
}  // namespace nibble::test
