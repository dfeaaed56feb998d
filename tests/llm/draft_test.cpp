// Speculative decoding on a device.
#include <nlohmann/json.hpp>
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using End = EngineEvent::End;

/// Every page that changes hands is filled with NaN.
CompiledModel compiled(const fs::path& path = tiny_model(), std::optional<std::int64_t> tokens = {}) {
  Options options = exact();
  options.buffer_reuse = BufferReuse::poison;
  options.kv_cache_tokens = tokens;
  return Core().compile_model(path, "", options);
}

fs::path changed_model(const std::function<void(models::Architecture&)>& change) {
  models::Architecture architecture = models::find_architecture("qwen2-tiny");
  change(architecture);
  return models::write_synthetic(architecture, scratch_folder());
}

/// It has a few more tokens, and hardly ever agrees with the tiny model.
CompiledModel stranger() {
  static const fs::path path = changed_model([](auto& model) { model.layers = 1, model.vocabulary += 24; });
  return compiled(path);
}

/// Keeps an answer to three tokens, so that drafts from anywhere are sometimes right.
std::map<std::int64_t, float> few_tokens() { return {{5, 40}, {6, 40}, {7, 40}}; }

std::vector<GenerationOptions> all_kinds_of_options() {
  return {{30},
          {.max_new_tokens = 21, .temperature = 0.8F, .top_k = 20, .top_p = 0.9F, .seed = 6, .logprobs = 2},
          {.max_new_tokens = 26, .temperature = 3, .repetition_penalty = 1.3F, .seed = 7, .logit_bias = few_tokens()},
          {.max_new_tokens = 40, .presence_penalty = 1, .frequency_penalty = 2, .logit_bias = few_tokens()},
          {.max_new_tokens = 12, .frequency_penalty = 2, .logit_bias = few_tokens()},
          {.max_new_tokens = 12, .presence_penalty = 2, .logit_bias = few_tokens()},
          {.max_new_tokens = 20, .stop_tokens = {5}, .logit_bias = {{5, 99}, {6, 50}}, .min_new_tokens = 6},
          {2}};
}

struct Answer {
  Integers tokens;
  Floats logprobs;
  std::optional<End> end;
};

std::map<RequestId, Answer> finish(Engine& engine) {
  std::map<RequestId, Answer> answers;
  while (!engine.idle()) {
    for (const EngineEvent& event : engine.step()) {
      Answer& answer = answers[event.request];
      EXPECT_FALSE(answer.end || event.error);
      if (event.token) answer.tokens.push_back(*event.token);
      if (event.logprobs) answer.logprobs.push_back(event.logprobs->logprob);
      answer.end = event.end;
    }
  }
  return answers;
}

EngineStatistics expect_as_without_drafts(const CompiledModel& model, const DraftOptions& draft) {
  Engine plain(compiled());
  Engine drafting(model, {.draft = draft});
  std::int64_t length = 20;
  for (const GenerationOptions& options : all_kinds_of_options()) {
    const Integers prompt = bench::random_tokens(model, length, length);
    for (Engine* engine : {&plain, &drafting}) engine->add(prompt, options);
    length += 2;
  }
  const std::map<RequestId, Answer> found = finish(drafting);
  for (const auto& [id, expected] : finish(plain)) {
    EXPECT_EQ(found.at(id).tokens, expected.tokens) << "request " << id;
    EXPECT_EQ(found.at(id).end, expected.end);
    EXPECT_THAT(found.at(id).logprobs, testing::Pointwise(testing::DoubleNear(1e-4), expected.logprobs));
  }
  EXPECT_EQ(drafting.statistics().used_pages, 0);
  return drafting.statistics();
}

TEST(Drafts, ChangeNoTokenOfRequestsThatShareSteps) {
  for (const DraftOptions& draft : {DraftOptions{true, {}, 3}, {false, compiled(), 3}, {false, stranger(), 3}}) {
    const EngineStatistics statistics = expect_as_without_drafts(compiled(), draft);
    EXPECT_GT(statistics.accepted_tokens, 5);
    EXPECT_LT(statistics.accepted_tokens, statistics.drafted_tokens);
    EXPECT_EQ(statistics.failed_drafts, 0);
  }
  EXPECT_GT(expect_as_without_drafts(compiled(), {.model = stranger()}).drafted_tokens, 0);
}

TEST(Drafts, SurviveFullPools) {
  EXPECT_GT(expect_as_without_drafts(compiled(tiny_model(), 128), {false, compiled(), 3}).preemptions, 0);
  EXPECT_GT(expect_as_without_drafts(compiled(), {false, compiled(tiny_model(), 32), 3}).failed_drafts, 0);
}

TEST(Drafts, OfTheModelItselfAreAllAcceptedEvenWhenSampling) {
  const CompiledModel model = compiled();
  Generator generator(model, {.model = model, .tokens = 3});
  Integers text = bench::random_tokens(model, 30);
  for (const float temperature : {0.0F, 1.0F}) {
    const GenerationOptions options{41, {}, temperature, 0, 1, 1.2F, 3};
    const Generation answer = generator.generate(text, options);
    EXPECT_EQ(answer.tokens, Generator(model).generate(text, options).tokens);
    EXPECT_EQ(answer.steps, 11);
    EXPECT_EQ(answer.accepted_tokens, 30);
    EXPECT_EQ(answer.reused_tokens, temperature == 0 ? 0 : 70);
    std::ranges::copy(answer.tokens, back_inserter(text));
  }
}

TEST(Drafts, KeepTheDistribution) {
  constexpr int samples = 400;
  const CompiledModel model = compiled();
  GenerationOptions options{.max_new_tokens = 3, .temperature = 1, .logit_bias = few_tokens()};
  Engine engine(model, {.max_sequences = 8, .draft = {.model = stranger(), .tokens = 1}});
  for (options.seed = 0; options.seed < samples; ++options.seed) engine.add(Integers{1}, options);
  std::map<Integers, int> counts;
  for (const auto& [id, answer] : finish(engine)) ++counts[answer.tokens];
  const EngineStatistics statistics = engine.statistics();
  EXPECT_GT(statistics.accepted_tokens, samples / 10);
  EXPECT_GT(statistics.drafted_tokens - statistics.accepted_tokens, samples / 10);

  double chi_square = 0;
  InferRequest inference = model.create_infer_request();
  for (std::int64_t number = 0; number < 27; ++number) {
    const Integers answer{5 + number / 9, 5 + number / 3 % 3, 5 + number % 3};
    inference.reset_state();
    const Floats logits = step(inference, integers({1, 3}, {1, answer[0], answer[1]}), 0).to_floats();
    double expected = samples;
    for (std::size_t row = 0; row < 3; ++row) {
      const auto weight = [&](std::int64_t token) { return std::exp(logits[row * 1000 + token]); };
      expected *= weight(answer[row]) / (weight(5) + weight(6) + weight(7));
    }
    chi_square += std::pow(counts[answer] - expected, 2) / expected;
  }
  // The 99.9th percentile, for 26 degrees of freedom.
  EXPECT_LT(chi_square, 54.1);
}

TEST(Drafts, NothingFollowsAStopTokenAmongThem) {
  const CompiledModel model = compiled();
  const Integers prompt = bench::random_tokens(model, 29);
  GenerationOptions options{20, {}, 1};
  Integers expected = Generator(model).generate(prompt, options).tokens;
  // The prompt's step gives one token, and the stop is the second of the four that are drafted after it.
  expected.resize(3);
  options.stop_tokens = {expected.back()};
  Engine engine(model, {.draft = {.model = compiled(), .tokens = 4}});
  const RequestId id = engine.add(prompt, options);
  const Answer answer = finish(engine).at(id);
  EXPECT_EQ(answer.tokens, expected);
  EXPECT_EQ(answer.end, End::stop_token);
  EXPECT_EQ(engine.statistics().steps, 2);
}

TEST(Drafts, ThatAreRejectedLeaveNothingInAWindow) {
  const CompiledModel model = compiled(changed_model([](auto& tiny) { tiny.window = 8; }), 64);
  const Integers prompt = bench::random_tokens(model, 50);
  const Generation answer = Generator(model, {.model = stranger(), .tokens = 7}).generate(prompt, {32});
  EXPECT_EQ(answer.tokens, Generator(model).generate(prompt, {32}).tokens);
  EXPECT_GT(answer.drafted_tokens, 150);
  EXPECT_EQ(answer.accepted_tokens, 0);
}

TEST(Drafts, DoNotPassAMask) {
  const CompiledModel model = compiled();
  Engine engine(model, {.draft = {.model = compiled(), .tokens = 4}});
  // Both models would repeat token 5, which only the first three masks allow.
  std::vector<std::uint32_t> mask(32, ~0U);
  const RequestId id = engine.add(Integers{1}, {.max_new_tokens = 6, .logit_bias = {{5, 99}, {6, 50}}}, mask);
  Integers tokens;
  while (!engine.idle()) {
    for (const EngineEvent& event : engine.step()) {
      tokens.push_back(event.token.value_or(-1));
      if (tokens.size() == 3) mask[0] = 1U << 6;
      engine.allow(id, mask);
    }
  }
  EXPECT_THAT(tokens, ElementsAre(5, 5, 5, 6, 6, 6));
}

TEST(Drafts, ThatCannotWorkAreRefused) {
  const CompiledModel model = compiled();
  const CompiledModel plain = Core().compile_model(tiny_model(), "", unfused());
  const CompiledModel other = compiled(changed_model([](auto& tiny) { tiny.layers = 1, tiny.vocabulary = 3000; }));
  EXPECT_THAT(error_of([&] { Generator(plain, {.lookup = true}); }), HasSubstr("the model has other state"));
  EXPECT_THAT(error_of([&] { Generator(model, {.model = plain}); }), HasSubstr("the draft model has other state"));
  EXPECT_THAT(error_of([&] { Generator(model, {.model = other}); }), HasSubstr("same tokenizer"));
  EXPECT_THAT(error_of([&] { Generator(model, {true, model}); }), HasSubstr("not from both"));
  EXPECT_THAT(error_of([&] { Generator(model, {true, {}, 8}); }), HasSubstr("between 1 and 7"));
}

TEST(Drafts, TheCommandReportsItsSteps) {
  const std::string command = "generate " + quoted(tiny_model()) + " --precision f32 --ids 1,2,3 --max-new-tokens 9 ";
  const auto report = [&](const std::string& draft) {
    return nlohmann::json::parse(nibble(command + "--json --draft " + draft).out);
  };
  const nlohmann::json plain = report("none");
  const nlohmann::json drafted = report(quoted(tiny_model()) + " --draft-tokens 3");
  EXPECT_EQ(drafted["tokens"], plain["tokens"]);
  EXPECT_EQ(report("lookup")["tokens"], plain["tokens"]);
  EXPECT_EQ(plain["steps"], 9);
  EXPECT_EQ(drafted["steps"], 3);
  EXPECT_EQ(drafted["accepted_tokens"], 6);
  EXPECT_THAT(nibble(command + "--draft lokup").err, HasSubstr("--draft takes none, lookup or a model"));
}

}  // namespace
}  // namespace nibble::test
