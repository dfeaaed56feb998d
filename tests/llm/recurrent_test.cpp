// Models with the gated delta rule, in requests and in engines.
#include <nlohmann/json.hpp>

#include "src/plugin/impl.hpp"
#include "tests/support/engine.hpp"

namespace nibble::test {
namespace {

fs::path write_hybrid() {
  models::Architecture architecture = models::find_architecture("qwen3-next-tiny");
  architecture.experts = 0;
  architecture.intermediate = 384;
  return models::write_synthetic(architecture, scratch_folder());
}

const fs::path& hybrid_path() {
  static const fs::path path = write_hybrid();
  return path;
}

/// The same model, but its loops name a last token, so they stay loops over plain variables.
CompiledModel looping() {
  const fs::path file = write_hybrid() / "openvino_model.xml";
  std::string xml = read_file(file);
  for (std::size_t at = xml.find("<port_map>"); at != std::string::npos; at = xml.find("<port_map>", at + 1))
    xml.insert(xml.find("axis=", at), R"(end="1000" )");
  write_file(file, xml);
  return Core().compile_model(file, "", exact());
}

std::int64_t used_slots(const CompiledModel& model) { return model.impl().pages->tables.counts().used_slots; }

class Recurrent : public testing::Test {
 protected:
  Integers alone(const Integers& prompt, const GenerationOptions& options) const {
    return Generator(model).generate(prompt, options).tokens;
  }

  const CompiledModel model = poisoned(hybrid_path());
};

/// The same inference on both, with the batch reordered first.
double step_both(InferRequest& fused, InferRequest& plain, const Integers& beams, std::int64_t tokens,
                 std::int64_t past) {
  const Tensor ids = Random(past).tensor(i64, {std::ssize(beams), tokens}, 0, 999);
  for (InferRequest* request : {&fused, &plain}) {
    bench::set_step(*request, ids, past);
    request->set_tensor("beam_idx", integers({std::ssize(beams)}, beams, i32));
    request->infer();
  }
  return relative_error(fused.get_tensor("logits"), plain.get_tensor("logits"));
}

/// About three times what is measured.
constexpr double f32_error = 6e-6;

TEST_F(Recurrent, ARequestFollowsItsBeamsAndTakesGivenStates) {
  InferRequest fused = model.create_infer_request();
  InferRequest plain = looping().create_infer_request();
  EXPECT_LE(step_both(fused, plain, {0, 1}, 11, 0), f32_error);
  EXPECT_LE(step_both(fused, plain, {1, 0}, 1, 11), f32_error);
  EXPECT_LE(step_both(fused, plain, {1, 1}, 1, 12), f32_error);
  EXPECT_LE(step_both(fused, plain, {1, 0}, 1, 13), f32_error);
  EXPECT_EQ(fused.impl().network.counters().replays, 2);
  EXPECT_THAT(primitives_of(plain.get_selection()), testing::Not(testing::Contains("delta_rule")));
  EXPECT_EQ(used_slots(model), 2);

  InferRequest copy = model.create_infer_request();
  for (std::size_t i = 0; i < fused.query_state().size(); ++i) {
    const Tensor state = plain.query_state()[i].get_state();
    ASSERT_EQ(fused.query_state()[i].get_state().get_shape(), state.get_shape());
    EXPECT_LE(relative_error(fused.query_state()[i].get_state(), state), f32_error);
    copy.query_state()[i].set_state(state);
  }
  EXPECT_LE(step_both(copy, plain, {1, 0}, 1, 14), f32_error);

  const auto state_of = [](InferRequest& request, const std::string& name) {
    std::vector<VariableState> all = request.query_state();
    return *std::ranges::find(all, name, &VariableState::get_name);
  };
  for (InferRequest* request : {&copy, &plain}) state_of(*request, "layers.0.ssm").reset();
  EXPECT_LE(step_both(copy, plain, {0, 1}, 1, 15), f32_error);
  EXPECT_THAT(error_of([&] { copy.trim_state(1); }), HasSubstr("its size is fixed"));
  EXPECT_THAT(error_of([&] { step_both(copy, plain, {0, 2}, 1, 16); }), HasSubstr("beam 2 is out of range"));
  EXPECT_LE(step_both(copy, plain, {0, 1}, 1, 16), f32_error);

  const Tensor kept = state_of(plain, "layers.0.ssm").get_state();
  Shape too_many = kept.get_shape();
  too_many[0] = 3;
  state_of(copy, "layers.0.ssm").set_state(Tensor(f32, too_many));
  EXPECT_THAT(error_of([&] { step_both(copy, plain, {0, 1}, 1, 17); }), HasSubstr("'layers.0.ssm' holds 3 sequences"));
  for (InferRequest* request : {&copy, &plain, &fused}) request->reset_state();
  EXPECT_EQ(used_slots(model), 0);
  for (InferRequest* request : {&copy, &plain}) state_of(*request, "layers.0.ssm").set_state(kept);
  EXPECT_LE(step_both(copy, plain, {1, 0}, 11, 0), f32_error);
}

TEST_F(Recurrent, SequencesShareStepsAndGetTheTokensThatTheyGetAlone) {
  EXPECT_EQ(Engine(model).batching(), "Requests share steps");
  EXPECT_LT(expect_as_alone(model, model, {.step_rows = 24, .prefix_caching = false}).steps, 60);
  EXPECT_EQ(used_slots(model), 0);
}

TEST_F(Recurrent, ACutChangesNoToken) {
  const std::string devices = fmt::format("{0}:{1}k,{0}", model.device(), model.impl().program->weight_bytes() / 2000);
  const CompiledModel cut = Core().compile_model(hybrid_path(), devices, model.impl().program->options());
  ASSERT_EQ(cut.impl().program->parts(), 2);
  expect_as_alone(cut, model);
}

TEST_F(Recurrent, ACutLeavesRoomForTheStates) {
  Options options;
  options.kv_cache_tokens = 1;
  const std::string h200 = "tools/devices/nvidia-h200.json";
  const std::int64_t weights = Core().explain(hybrid_path(), h200, options).summary.weight_bytes;
  const auto parts_with = [&](std::int64_t slots) {
    nlohmann::json first = nlohmann::json::parse(read_file(h200));
    first["global_memory"] = (weights + slots * model.impl().program->kv().state_bytes()) * 10 / 9;
    const fs::path path = scratch_folder() / "first.json";
    write_file(path, first.dump());
    return Core().explain(hybrid_path(), path.string() + "," + h200, options).summary.parts.size();
  };
  EXPECT_EQ(parts_with(12), 2);
  EXPECT_EQ(parts_with(20), 0);
}

TEST_F(Recurrent, AFullPoolPreemptsAndLosesNothing) {
  EXPECT_GT(expect_as_alone(poisoned(hybrid_path(), 160), model).preemptions, 0);
}

TEST_F(Recurrent, ADecodingSequenceHoldsTwoSlotsAndOneThatIsCancelledIsResumed) {
  Engine engine(model);
  const Integers prompt = bench::random_tokens(model, 11);
  const RequestId going = engine.add(prompt, {1000});
  Answers answers;
  while (answers[going].tokens.size() < 3) answers.step(engine);
  EXPECT_EQ(used_slots(model), 2);
  engine.cancel(going);
  answers.finish(engine);
  EXPECT_EQ(used_slots(model), 1);
  const Answer resumed = run(engine, joined(prompt, answers[going].tokens), {2});
  EXPECT_EQ(resumed.cached_tokens, 13);
  EXPECT_EQ(joined(answers[going].tokens, resumed.tokens), alone(prompt, {5}));
}

TEST_F(Recurrent, ARowWhoseMaskIsLateIsTakenBack) {
  const Integers prompt = bench::random_tokens(model, 11);
  const std::vector<std::uint32_t> all(32, ~0U);
  Engine engine(model);
  const RequestId id = engine.add(prompt, {5}, all);
  Answers answers;
  while (!engine.idle()) {
    for (int i = 0; i < 3; ++i) answers.step(engine);
    engine.allow(id, all);
  }
  EXPECT_GT(engine.statistics().late_masks, 0);
  EXPECT_EQ(answers[id].tokens, alone(prompt, {5}));
}

TEST_F(Recurrent, TheNextTurnKeepsTheHistoryThoughTheTemplateRewritesTheAnswer) {
  Engine engine(model, {.step_rows = 24});
  Generator generator(model);
  std::array<Integers, 2> texts{bench::random_tokens(model, 50, 1), bench::random_tokens(model, 70, 2)};
  for (int turn = 0; turn < 3; ++turn) {
    for (Integers& text : texts) {
      const Answer answer = run(engine, text, {4});
      // The last prompt was 19 tokens shorter, and has a checkpoint 16 before its end.
      const std::int64_t kept = turn == 0 ? 0 : std::ssize(text) - 19 - 16;
      EXPECT_EQ(answer.cached_tokens, kept);
      EXPECT_EQ(answer.tokens, alone(text, {4}));
      if (&text == texts.data()) {
        const Generation own = generator.generate(text, {4});
        EXPECT_EQ(own.reused_tokens, kept);
        EXPECT_EQ(own.tokens, answer.tokens);
        EXPECT_EQ(generator.context(), joined(text, {own.tokens.begin(), own.tokens.end() - 1}));
      }
      text.resize(text.size() - 4);
      text = joined(text, bench::random_tokens(model, 23, 7 + turn));
    }
  }
}

TEST_F(Recurrent, ATextThatGoesOnIsReusedWholeAndASystemPromptFromItsThirdUse) {
  Engine engine(model, {.step_rows = 24});
  const Integers system = bench::random_tokens(model, 70);
  Integers text;
  for (const std::int64_t user : {0, 1, 2}) {
    text = joined(system, bench::random_tokens(model, 20, 5 + user));
    const Answer answer = run(engine, text, {3});
    EXPECT_EQ(answer.cached_tokens, user < 2 ? 0 : 64);
    EXPECT_EQ(answer.tokens, alone(text, {3}));
    text = joined(text, answer.tokens);
  }
  const Answer further = run(engine, text, {3});
  EXPECT_EQ(further.cached_tokens, std::ssize(text) - 1);
  EXPECT_EQ(further.tokens, alone(text, {3}));
}

TEST_F(Recurrent, RejectedDraftsLeaveNoTraceInTheState) {
  // Answers of three tokens, so that a lookup is sometimes right.
  const GenerationOptions options{
      .max_new_tokens = 30, .temperature = 3, .logit_bias = {{5, 40}, {6, 40}, {7, 40}}, .logprobs = 0};
  const Integers prompt{5, 6, 7, 5, 6, 6, 7, 7, 5, 5, 7};
  const Generation expected = Generator(model).generate(prompt, options);
  const Generation found = Generator(model, {.lookup = true, .tokens = 3}).generate(prompt, options);
  EXPECT_EQ(found.tokens, expected.tokens);
  for (std::size_t i = 0; i < expected.logprobs.size(); ++i)
    EXPECT_NEAR(found.logprobs.at(i).logprob, expected.logprobs[i].logprob, 1e-4);
  EXPECT_GT(found.accepted_tokens, 0);
  EXPECT_LT(found.accepted_tokens, found.drafted_tokens);
  EXPECT_THAT(error_of([&] { Generator(model, {.model = model}); }), HasSubstr("the draft model has recurrent layers"));
}

}  // namespace
}  // namespace nibble::test
