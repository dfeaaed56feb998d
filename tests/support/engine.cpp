#include "tests/support/engine.hpp"

#include "src/plugin/impl.hpp"

namespace nibble::test {
namespace {

struct Request {
  Integers prompt;
  GenerationOptions options;
};

/// Of all kinds of length and sampling.
std::vector<Request> mixed_requests(const CompiledModel& model) {
  const auto prompt = [&](std::int64_t length) { return bench::random_tokens(model, length, length); };
  return {{prompt(41), {20}},
          {prompt(1), {3, {}, 1, 0, 1, 1, 5}},
          {prompt(100), {12, {}, 0.8F, 20, 0.9F, 1, 6}},
          {prompt(32), {40, {}, 0, 0, 1, 1.7F}},
          {joined(prompt(41), prompt(9)), {9, {}, 1.2F, 0, 0.6F, 1.3F, 7}},
          {prompt(63), {25}}};
}

}  // namespace

void Answers::step(Engine& engine) {
  for (const EngineEvent& event : engine.step()) {
    Answer& answer = (*this)[event.request];
    EXPECT_FALSE(answer.end);
    if (event.token) answer.tokens.push_back(*event.token);
    if (event.error) answer.error = error_of([&] { std::rethrow_exception(event.error); });
    answer.end = event.end, answer.cached_tokens = event.cached_tokens;
  }
}

Answer run(Engine& engine, const Integers& prompt, const GenerationOptions& options) {
  const RequestId id = engine.add(prompt, options);
  Answers answers;
  answers.finish(engine);
  return answers.at(id);
}

Integers joined(Integers first, const Integers& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

EngineStatistics expect_as_alone(const CompiledModel& model, const CompiledModel& reference,
                                 const EngineOptions& options) {
  Engine engine(model, options);
  Answers answers;
  std::map<RequestId, Request> asked;
  for (const Request& request : mixed_requests(model)) {
    asked[engine.add(request.prompt, request.options)] = request;
    answers.step(engine);
  }
  answers.finish(engine);
  for (const auto& [id, request] : asked) {
    EXPECT_EQ(answers[id].tokens, Generator(reference).generate(request.prompt, request.options).tokens) << id;
    EXPECT_EQ(answers[id].end, End::length) << answers[id].error;
  }
  // Snapshots of recurrent states hold on to their pages.
  if (!model.impl().pages->tables.has_states()) {
    EXPECT_EQ(engine.statistics().used_pages, 0);
  }
  return engine.statistics();
}

CompiledModel poisoned(const fs::path& path, std::optional<std::int64_t> tokens, Options options) {
  options.buffer_reuse = BufferReuse::poison;
  options.kv_cache_tokens = tokens;
  return Core().compile_model(path, "", options);
}

}  // namespace nibble::test
