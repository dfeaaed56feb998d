#include "src/llm/given_rows.hpp"

#include "tests/support/language_model.hpp"

namespace nibble::test {
namespace {

constexpr std::int64_t width = LanguageModel::width, vocabulary = LanguageModel::vocabulary, place = 7;

Tensor table() { return Random(3).tensor(f32, {vocabulary, width}); }

void move_model(const fs::path& from, const fs::path& folder, const std::string& part) {
  for (const char* suffix : {".xml", ".bin"})
    fs::rename(from / ("openvino_model" + std::string(suffix)), folder / ("openvino_" + part + "_model" + suffix));
}

/// With all that the families take: positions of four axes, inputs for each layer, and token types that let a
/// picture's rows see each other: a row's type is 0, or 100 times its picture's start plus the end.
fs::path write_multimodal(std::int64_t window = 0) {
  const fs::path folder = write_language_model([&](LanguageModel& m) {
    const Port factors = m.ir.constant(floats({4, 1, 1}, {0.1, 0.7, 0.4, -0.2}));
    m.positions = m.reduce("ReduceSum", m.op("Multiply", {m.real(m.positions), factors}), {0}, false);
    const Port types = m.unsqueeze(m.ir.parameter("token_type_ids", i64, "?,?"), {1, 3});
    const Port in_picture = m.all_of({m.op("Greater", {types, m.integer(0)}),
                                      m.op("GreaterEqual", {m.key, m.op("Divide", {types, m.integer(100)})}),
                                      m.op("Less", {m.key, m.op("FloorMod", {types, m.integer(100)})})});
    Port seen = m.causal();
    if (window > 0) seen = m.all_of({seen, m.op("Less", {m.op("Subtract", {m.query, m.key}), m.integer(window)})});
    const Port mask = m.all_of({m.op("LogicalOr", {seen, in_picture}), m.present});
    const Port rows = m.op("Add", {m.ids, m.ir.parameter("per_layer_inputs", f32, "?,?,16")});
    return m.layer(rows, m.additive(mask), m.ir.constant(Random(2).tensor(f32, {width / 2})));
  });
  pugi::xml_document document;
  document.load_file((folder / "openvino_model.xml").c_str());
  const auto redeclare = [&](const std::string& old, const char* name, const char* type, const char* shape) {
    pugi::xml_node port = document.select_node(("//port[@names='" + old + "']").c_str()).node();
    port.attribute("names") = name;
    port.parent().parent().child("data").attribute("element_type") = type;
    port.parent().parent().child("data").attribute("shape") = shape;
  };
  redeclare("input_ids", "inputs_embeds", "f32", "?,?,16");
  redeclare("position_ids", "position_ids", "i64", "4,?,?");
  document.save_file((folder / "openvino_model.xml").c_str());
  move_model(folder, folder, "language");
  for (const char* part : {"text_embeddings", "text_embeddings_per_layer"}) {
    const auto lookup = [](IrBuilder& ir) {
      return std::vector{ir.op("Gather", {ir.constant(table()), ir.parameter("input", i64, "?,?"), ir.scalar(0, i64)})};
    };
    move_model(write_model(lookup), folder, part);
  }
  return folder;
}

struct Prompt {
  Integers tokens;
  std::vector<PromptEmbeddings> embeddings = {};
  /// What the language model is to get: four for each token, and the next one's on the last three axes.
  std::vector<Integers> positions = {};
  std::int64_t next = 0;

  Prompt& text(const Integers& more) {
    for (const std::int64_t token : more) {
      positions.push_back({std::ssize(tokens), next, next, next});
      tokens.push_back(token);
      ++next;
    }
    return *this;
  }
  /// Without a `grid` its rows have the positions of text.
  Prompt& picture(std::uint64_t seed, std::int64_t height, std::int64_t columns, bool grid = true) {
    const std::int64_t count = height * columns;
    embeddings.push_back({std::ssize(tokens), Random(seed).tensor(f32, {count, width})});
    if (!grid) return text(Integers(count, place));
    Tensor& own = embeddings.back().positions = Tensor(i32, {3, count});
    for (std::int64_t i = 0; i < count; ++i) {
      own.set_integer(count + i, i / columns);
      own.set_integer(2 * count + i, i % columns);
      positions.push_back({std::ssize(tokens), next, next + i / columns, next + i % columns});
      tokens.push_back(place);
    }
    next += std::max(height, columns);
    return *this;
  }
  Prompt& looking(LookAhead where) {
    embeddings.back().look_ahead = where;
    return *this;
  }
  GenerationOptions options() const { return {.max_new_tokens = 4, .logprobs = 0, .embeddings = embeddings}; }
};

/// Of one inference of the language model alone, over the whole text. Rows look ahead from `least` on.
Floats logits_of(const CompiledModel& alone, Prompt prompt, LookAhead least = LookAhead::everywhere) {
  // All texts are as long, for one set of kernels.
  constexpr std::int64_t length = 64;
  prompt.text(Integers(length - prompt.tokens.size()));
  Tensor own(f32, {1, length, width}), positions(i64, {4, 1, length});
  const Tensor embedded = table();
  for (std::int64_t i = 0; i < length; ++i) {
    std::copy_n(embedded.data<float>() + prompt.tokens[i] * width, width, own.data<float>() + i * width);
    for (std::int64_t axis = 0; axis < 4; ++axis) positions.set_integer(axis * length + i, prompt.positions[i][axis]);
  }
  const Tensor rows = own.clone();
  const Tensor types(i64, {1, length});
  for (const PromptEmbeddings& given : prompt.embeddings) {
    std::copy_n(given.rows.data<float>(), given.rows.get_size(), rows.data<float>() + given.start * width);
    const std::int64_t count = given.rows.get_shape()[0];
    if (given.look_ahead >= least)
      std::fill_n(types.data<std::int64_t>() + given.start, count, 101 * given.start + count);
  }
  InferRequest request = alone.create_infer_request();
  return infer(request, {rows, filled({1, length}, 1, i64), positions, integers({1}, {0}, i32), types, own})
      .to_floats();
}

double logprob_of(const Floats& logits, std::int64_t row, std::int64_t token) {
  double sum = 0;
  for (const double logit : std::span(logits).subspan(row * vocabulary, vocabulary)) sum += std::exp(logit);
  return logits[row * vocabulary + token] - std::log(sum);
}

void expect_right(const CompiledModel& alone, Prompt prompt, const std::vector<TokenLogprobs>& answer) {
  const std::int64_t last = std::ssize(prompt.tokens) - 1;
  ASSERT_EQ(answer.size(), 4);
  for (const TokenLogprobs& token : answer) prompt.text({token.token});
  const Floats logits = logits_of(alone, prompt);
  for (std::int64_t i = 0; i < 4; ++i) {
    const auto row = std::span(logits).subspan((last + i) * vocabulary, vocabulary);
    EXPECT_EQ(answer[i].token, std::ranges::max_element(row) - row.begin());
    EXPECT_NEAR(answer[i].logprob, logprob_of(logits, last + i, answer[i].token), 1e-4);
  }
}

TEST(GivenRows, ReachTheModelInSharedStepsAndTellCachedPagesApart) {
  const fs::path folder = write_multimodal();
  const CompiledModel model = Core().compile_model(folder, "", exact());
  const CompiledModel alone = Core().compile_model(folder / "openvino_language_model.xml", "", exact());
  std::vector<std::string> inputs;
  for (const PortInfo& port : model.inputs()) inputs.push_back(port.get_any_name());
  EXPECT_THAT(inputs, ElementsAre("input_ids", "attention_mask", "position_ids", "beam_idx"));

  Engine engine(model, {.step_rows = 8});
  EXPECT_THAT(engine.batching(), testing::Not(HasSubstr("take turns")));
  const auto cached_tokens = [&](const std::vector<Prompt>& prompts) {
    std::map<RequestId, std::vector<TokenLogprobs>> answers;
    std::map<RequestId, std::int64_t> cached;
    for (const Prompt& prompt : prompts) answers[engine.add(prompt.tokens, prompt.options())];
    while (!engine.idle()) {
      for (const EngineEvent& event : engine.step()) {
        if (event.error) std::rethrow_exception(event.error);
        answers[event.request].push_back(event.logprobs.value());
        cached[event.request] = event.cached_tokens;
      }
    }
    Integers counts;
    for (const auto& [id, answer] : answers) {
      expect_right(alone, prompts[counts.size()], answer);
      counts.push_back(cached[id]);
    }
    return counts;
  };
  const auto with = [](std::uint64_t seed, std::int64_t height = 5, std::int64_t columns = 8) {
    return Prompt().text({1, 2, 3}).picture(seed, height, columns).text({4, 5});
  };
  const Prompt text = Prompt().text(with(1).tokens);
  // The same tokens three times, and a prompt that starts and ends with pictures.
  EXPECT_THAT(
      cached_tokens({with(1), with(2), text, Prompt().picture(3, 2, 3).picture(4, 1, 3, false).picture(5, 3, 1)}),
      ElementsAre(0, 0, 0, 0));
  Prompt nearly = with(1);
  nearly.embeddings[0].rows.data<float>()[40 * width - 1] += 1e-6F;
  EXPECT_THAT(cached_tokens({with(1).text({6}), with(2), text, nearly, with(1, 8, 5)}), ElementsAre(45, 44, 44, 3, 3));

  EXPECT_THAT(cached_tokens({Prompt().text({1, 2, 3}).picture(1, 5, 8).looking(LookAhead::everywhere).text({4, 5})}),
              ElementsAre(3));

  Generator generator(model);
  for (const auto& [seed, reused] : {std::pair{1, 0}, {1, 44}, {2, 3}}) {
    GenerationOptions options = with(seed).options();
    options.prefill_chunk = 8;
    const Generation answer = generator.generate(with(seed).tokens, options);
    expect_right(alone, with(seed), answer.logprobs);
    EXPECT_EQ(answer.reused_tokens, reused);
    EXPECT_EQ(Integers(generator.context().begin(), generator.context().begin() + 45), with(seed).tokens);
  }
}

TEST(GivenRows, LookAheadInTheLayersThatTheyName) {
  using enum LookAhead;
  const std::vector prompts{
      Prompt().text({1, 2, 3}).picture(1, 4, 5).looking(everywhere).text({4}),
      Prompt().picture(2, 2, 3).looking(in_windows).picture(3, 3, 3).looking(everywhere).picture(4, 2, 2).text({5, 6}),
      Prompt().text(Integers(30, 9)).picture(5, 2, 2).looking(in_windows).text({8})};
  for (const std::int64_t window : {0, 12}) {
    const fs::path folder = write_multimodal(window);
    const CompiledModel alone = Core().compile_model(folder / "openvino_language_model.xml", "", exact());
    Engine engine(Core().compile_model(folder, "", exact()), {.step_rows = 8});
    for (const Prompt& prompt : prompts)
      engine.add(prompt.tokens, {.max_new_tokens = 1, .prompt_logprobs = 0, .embeddings = prompt.embeddings});
    std::size_t answers = 0;
    while (!engine.idle()) {
      for (const EngineEvent& event : engine.step()) {
        const Prompt& prompt = prompts.at(event.request - 1);
        const Floats logits = logits_of(alone, prompt, window > 0 ? in_windows : everywhere);
        ASSERT_EQ(event.prompt_logprobs.size(), prompt.tokens.size() - 1);
        for (std::int64_t row = 0; const TokenLogprobs& score : event.prompt_logprobs)
          EXPECT_NEAR(score.logprob, logprob_of(logits, row++, score.token), 1e-4) << window << " " << event.request;
        ++answers;
      }
    }
    EXPECT_EQ(answers, prompts.size());
  }
}

TEST(GivenRows, CostTextNoLaunch) {
  const Explanation step = Core().explain_step(write_multimodal(), {}, "tools/devices/nvidia-h200.json");
  EXPECT_THAT(primitives_of(step), AllOf(testing::Contains("embedding"), testing::Not(testing::Contains("override"))));
}

TEST(GivenRows, AreChecked) {
  const fs::path folder = write_multimodal();
  Engine engine(Core().compile_model(folder, "", exact()));
  const Integers prompt(5, place);
  const auto refusal = [&](const std::vector<PromptEmbeddings>& embeddings) {
    return error_of([&] { engine.add(prompt, {.embeddings = embeddings}); });
  };
  const Tensor rows(f32, {2, width});
  EXPECT_THAT(refusal({{0, Tensor(f32, {2, 3})}}), HasSubstr("must be f32 [rows, 16]"));
  EXPECT_THAT(refusal({{0, Tensor(f16, {2, width})}}), HasSubstr("not f16"));
  EXPECT_THAT(refusal({{}}), HasSubstr("not nothing"));
  EXPECT_THAT(refusal({{4, rows}}), HasSubstr("do not fit a prompt of 5 tokens"));
  EXPECT_THAT(refusal({{-1, rows}}), HasSubstr("do not fit"));
  EXPECT_THAT(refusal({{0, rows}, {1, rows}}), HasSubstr("before the end of those before them"));
  EXPECT_THAT(refusal({{0, filled({2, width}, NAN)}}), HasSubstr("NaN"));
  EXPECT_THAT(refusal({{0, rows, Tensor(i64, {2, 2})}}), HasSubstr("integers [3, 2]"));
  EXPECT_THAT(refusal({{0, rows, filled({3, 2}, -1, i64)}}), HasSubstr("not -1"));
  EXPECT_THAT(refusal({{3, rows, {}, LookAhead::everywhere}}), HasSubstr("a token must follow"));
  EXPECT_TRUE(engine.idle());
  Options unfused = exact();
  unfused.fusion = false;
  engine = Engine(Core().compile_model(folder, "", unfused));
  EXPECT_THAT(refusal({{0, rows, {}, LookAhead::everywhere}}), HasSubstr("whose requests share steps"));
  engine = Engine(Core().compile_model(write_language_model([](LanguageModel& m) { return m.layer(m.embedded); })));
  EXPECT_THAT(refusal({{0, rows}}), HasSubstr("the model takes no embeddings"));

  fs::remove(folder / "openvino_text_embeddings_model.xml");
  EXPECT_THAT(error_of([&] { Core().compile_model(folder); }), HasSubstr("openvino_text_embeddings_model.xml"));
}

TEST(GivenRows, NeverGetTheKeyOfOthersThatWereForgotten) {
  llm::EmbeddingKeys keys(2 * width * sizeof(float));
  const auto key_of = [&](double value, std::int64_t token = place) {
    std::vector<PromptEmbeddings> given{{1, filled({1, width}, value)}};
    const Integers all = keys.keys_of(Integers{3, token}, given);
    EXPECT_EQ(all[0], 3);
    return all[1];
  };
  const std::int64_t first = key_of(1), second = key_of(2);
  EXPECT_EQ(key_of(1), first);
  const std::set all{first, second, key_of(3), key_of(2), key_of(2, place + 1)};
  EXPECT_EQ(all.size(), 5);
  EXPECT_LT(*all.rbegin(), 0);
}

}  // namespace
}  // namespace nibble::test
