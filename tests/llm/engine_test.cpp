#include <future>

#include "src/llm/step_layout.hpp"
#include "src/plugin/impl.hpp"
#include "tests/support/engine.hpp"

namespace nibble::test {
namespace {

TEST(Engine, ARequestGetsTheSameTokensInAnyCompany) {
  const CompiledModel model = poisoned(tiny_model());
  EXPECT_EQ(Engine(model).batching(), "Requests share steps");
  EXPECT_LT(expect_as_alone(model, Core().compile_model(tiny_model(), "", unfused())).steps, 60);
}

TEST(Engine, AMixtureOfExpertsSharesStepsToo) {
  const fs::path path = models::write_synthetic(models::find_architecture("qwen3-moe-tiny"), scratch_folder());
  EXPECT_LT(expect_as_alone(poisoned(path), Core().compile_model(path, "", exact())).steps, 60);
}

TEST(Engine, AFullPoolPreemptsAndLosesNothing) {
  const CompiledModel model = poisoned(tiny_model(), 160);
  const EngineStatistics statistics = expect_as_alone(model, Core().compile_model(tiny_model(), "", exact()));
  EXPECT_GT(statistics.preemptions, 0);
  EXPECT_EQ(statistics.cached_pages + statistics.free_pages, 5);
  // Keys and values of two layers, each with two heads of 64 floats.
  EXPECT_EQ(statistics.kv_cache_bytes, 160 * 4 * 2 * 64 * 4);

  Engine engine(model);
  EXPECT_THAT(error_of([&] { engine.add(Integers(161)); }), HasSubstr("bounded to 160"));
  const Answer longest = run(engine, Integers(150), {100});
  EXPECT_EQ(longest.tokens.size(), 11U);
  EXPECT_EQ(longest.end, End::length);

  InferRequest other = model.create_infer_request();
  step(other, Tensor(i64, {1, 100}), 0);
  EXPECT_THAT(run(engine, Integers(40, 1), {1}).error, HasSubstr("4 of its 5 pages"));
  EXPECT_THAT(error_of([&] { step(other, Tensor(i64, {1, 100}), 100); }), HasSubstr("no room for a sequence of 200"));
  other.reset_state();
  EXPECT_EQ(run(engine, Integers(40, 1), {1}).end, End::length);
}

TEST(Engine, AWindowRunsFarBeyondItsPool) {
  models::Architecture architecture = models::find_architecture("qwen2-tiny");
  architecture.window = 40;
  const fs::path path = models::write_synthetic(architecture, scratch_folder());
  const CompiledModel model = poisoned(path, 96);
  const Integers prompt = bench::random_tokens(model, 200);
  const Integers expected = Generator(Core().compile_model(path, "", unfused())).generate(prompt, {40}).tokens;
  Engine engine(model);
  EXPECT_EQ(run(engine, prompt, {40}).tokens, expected);
  EXPECT_EQ(run(engine, joined(prompt, expected), {1}).cached_tokens, 239);
  Generator generator(model);
  EXPECT_EQ(generator.generate(prompt, {40}).tokens, expected);
  const auto again = generator.generate(prompt, {40});
  EXPECT_EQ(again.reused_tokens, 0);
  EXPECT_EQ(again.tokens, expected);
}

class AnyModel : public testing::TestWithParam<bool> {
 protected:
  const CompiledModel model = poisoned(tiny_model(), {}, GetParam() ? exact() : unfused());
  Engine engine{model};
};

TEST_P(AnyModel, ConversationsThatTakeTurnsKeepTheirHistories) {
  std::array<Integers, 2> texts{bench::random_tokens(model, 50, 1), bench::random_tokens(model, 70, 2)};
  for (int turn = 0; turn < 3; ++turn) {
    for (Integers& text : texts) {
      const Answer answer = run(engine, text, {4});
      EXPECT_EQ(answer.cached_tokens, turn == 0 ? 0 : std::ssize(text) - 3);
      EXPECT_EQ(answer.tokens, Generator(model).generate(text, {4}).tokens);
      text = joined(joined(text, answer.tokens), {5, 6});
    }
  }
  texts[0].resize(37);
  const Answer earlier = run(engine, texts[0], {4});
  EXPECT_EQ(earlier.cached_tokens, 36);
  EXPECT_EQ(earlier.tokens, Generator(model).generate(texts[0], {4}).tokens);
}

TEST_P(AnyModel, CancellingTouchesNoOtherAndKeepsTheCache) {
  const Integers prompt = bench::random_tokens(model, 45);
  const RequestId going = engine.add(prompt, {1000});
  const RequestId staying = engine.add(Integers{4, 5}, {12});
  Answers answers;
  while (answers[going].tokens.size() < 3) answers.step(engine);
  engine.cancel(going);
  engine.cancel(engine.add(prompt));
  answers.finish(engine);
  EXPECT_EQ(answers[going].end, End::cancelled);
  EXPECT_EQ(answers[staying].tokens, Generator(model).generate(Integers{4, 5}, {12}).tokens);
  const Answer resumed = run(engine, joined(prompt, answers[going].tokens), {2});
  EXPECT_EQ(resumed.cached_tokens, 47);
  EXPECT_EQ(joined(answers[going].tokens, resumed.tokens), Generator(model).generate(prompt, {5}).tokens);
}

INSTANTIATE_TEST_SUITE_P(Engine, AnyModel, testing::Bool(),
                         [](const auto& entry) { return entry.param ? "paged" : "plain"; });

TEST(Engine, AModelThatCannotShareStepsTakesTurns) {
  const CompiledModel model = Core().compile_model(tiny_model(), "", unfused());
  EXPECT_THAT(Engine(model).batching(), HasSubstr("take turns: "));
  expect_as_alone(model, Core().compile_model(tiny_model(), "", exact()));
}

/// Its logits are a table's row for the last token: 0 and 1 follow each other, 2 leads to 3, and 3 has NaN.
fs::path scripted_model() {
  return write_model([](IrBuilder& ir) {
    const IrBuilder::Attributes variable{{"variable_id", "unused"}};
    ir.op("Assign", {ir.op("ReadValue", {ir.constant(Tensor(f32, {1}))}, variable)}, variable);
    const Tensor table = floats({4, 4}, {0, 99, 0, 0, 99, 0, 0, 0, 0, 0, 0, 99, NAN, NAN, NAN, NAN});
    return std::vector{ir.op("Gather", {ir.constant(table), ir.parameter("input_ids", i64, "1,?"), ir.scalar(0, i64)})};
  });
}

TEST(Engine, NanLogitsFailTheirRequestAlone) {
  const CompiledModel model = Core().compile_model(scripted_model());
  Engine engine(model);
  const RequestId failing = engine.add(Integers{2}, {9, {}, 0.5F});
  const RequestId healthy = engine.add(Integers{0}, {9, {0}});
  Answers answers;
  answers.finish(engine);
  EXPECT_THAT(answers[failing].tokens, ElementsAre(3));
  EXPECT_THAT(answers[failing].error, HasSubstr("logits after 2 tokens contain NaN"));
  EXPECT_THAT(answers[healthy].tokens, ElementsAre(1, 0));
  EXPECT_EQ(answers[healthy].end, End::stop_token);

  Generator generator(model);
  EXPECT_THAT(error_of([&] { generator.generate(Integers{2}); }), HasSubstr("NaN"));
  EXPECT_THAT(generator.generate(Integers{1}, {2}).tokens, ElementsAre(0, 1));
}

TEST(Engine, ASequenceOfNanDoesNotReachTheOthersInItsSteps) {
  for (const Options& options : {Options{}, exact()}) {
    const CompiledModel model = poisoned(tiny_model(), {}, options);
    const Integers prompt = bench::random_tokens(model, 41);
    const auto tokens_beside = [&](bool spoiled) {
      Engine engine(model, {.prefix_caching = false});
      const RequestId other = engine.add(Integers{1, 2, 3}, {9});
      const RequestId healthy = engine.add(prompt, {9});
      Answers answers;
      answers.step(engine);
      graph::KvPool& pool = *model.impl().pages->pool;
      // The first request has the first page that was free.
      if (spoiled) pool.poison(0, 0);
      answers.finish(engine);
      EXPECT_EQ(answers[other].end, spoiled ? End::failed : End::length);
      return answers[healthy].tokens;
    };
    const Integers beside_nan = tokens_beside(true);
    EXPECT_EQ(beside_nan.size(), 9U);
    EXPECT_EQ(beside_nan, tokens_beside(false));
  }
}

TEST(Engine, RefusesBadRequestsAtOnceAndEndsEmptyOnes) {
  const CompiledModel model = Core().compile_model(tiny_model());
  EXPECT_THAT(error_of([&] { Engine(model, {.step_rows = 0}); }), HasSubstr("step_rows"));
  EXPECT_THAT(error_of([&] { Engine(model, {.max_sequences = 5000}); }), HasSubstr("4096"));
  Engine engine(model);
  EXPECT_THAT(error_of([&] { engine.add(Integers{1000}); }), HasSubstr("token 1000 is outside"));
  EXPECT_TRUE(engine.idle());
  EXPECT_TRUE(engine.step().empty());
  EXPECT_EQ(run(engine, {1}, {0}).end, End::length);
}

TEST(Engine, OthersMayAddAndCancelAndInferMeanwhile) {
  const CompiledModel model = Core().compile_model(tiny_model(), "", exact());
  const Integers prompt = bench::random_tokens(model, 41);
  const Integers expected = Generator(model).generate(prompt, {6}).tokens;
  Engine engine(model);
  auto adding = std::async(std::launch::async, [&] {
    std::vector<RequestId> kept;
    for (int i = 0; i < 6; ++i) {
      kept.push_back(engine.add(prompt, {6}));
      engine.cancel(engine.add(prompt, {1000}));
      // Its long prompts make the pool grow under the engine's steps.
      Generator(model).generate(bench::random_tokens(model, 200 * (i + 1)), {1});
    }
    return kept;
  });
  Answers answers;
  while (adding.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) answers.step(engine);
  answers.finish(engine);
  for (const RequestId id : adding.get()) EXPECT_EQ(answers[id].tokens, expected);
}

TEST(Engine, AU8CacheHalvesThePoolWithinItsError) {
  const auto with_type = [](DataType type) {
    Options options;
    options.kv_cache_type = type;
    return poisoned(tiny_model(), 64, options);
  };
  const CompiledModel narrow = with_type(u8);
  const CompiledModel wide = with_type(f16);
  const Integers tokens = bench::random_tokens(narrow, 50);
  const double error = relative_error(bench::forced_logits(narrow, tokens, 41), bench::forced_logits(wide, tokens, 41));
  EXPECT_GT(error, 1e-4);
  EXPECT_LE(error, 8e-3);
  EXPECT_EQ(narrow.impl().pages->byte_size() * (2 * 64 + 4), wide.impl().pages->byte_size() * (64 + 4));

  InferRequest request = narrow.create_infer_request();
  const Tensor given = Random(1).tensor(f32, {1, 2, 40, 64});
  for (VariableState& state : request.query_state()) state.set_state(given);
  EXPECT_LE(relative_error(request.query_state()[3].get_state(), given), 5e-3);
  EXPECT_THAT(error_of([&] { with_type(i32); }), HasSubstr("one of auto, f32, f16, u8"));
}

TEST(Generator, StopsBetweenTheChunksOfALongPrompt) {
  const CompiledModel model = Core().compile_model(tiny_model());
  Generator generator(model);
  Integers contexts;
  generator.set_step_callback([&] {
    contexts.push_back(std::ssize(generator.context()));
    if (contexts.size() == 2) throw Cancelled("interrupted");
  });
  EXPECT_THROW(generator.generate(Integers(1000), {.prefill_chunk = 40}), Cancelled);
  EXPECT_THAT(contexts, ElementsAre(40, 80));
  const graph::Network::Counters& counters = generator.request().impl().network.counters();
  EXPECT_EQ(counters.recordings + counters.replays, 2);
}

TEST(RowBuckets, AreFewAndWasteLittle) {
  std::set<std::int64_t> buckets;
  for (std::int64_t rows = 1; rows <= 512; ++rows) buckets.insert(llm::row_bucket(rows, true));
  EXPECT_THAT(buckets, ElementsAre(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512));
  EXPECT_EQ(llm::row_bucket(65, false), 72);
}

}  // namespace
}  // namespace nibble::test
