#pragma once

#include "tests/support/support.hpp"

/// Drives engines in tests.
namespace nibble::test {

using End = EngineEvent::End;

struct Answer {
  Integers tokens;
  std::optional<End> end;
  std::int64_t cached_tokens = 0;
  std::string error;
};

struct Answers : std::map<RequestId, Answer> {
  void step(Engine& engine);
  void finish(Engine& engine) {
    while (!engine.idle()) step(engine);
  }
};

Answer run(Engine& engine, const Integers& prompt, const GenerationOptions& options);

Integers joined(Integers first, const Integers& second);

/// One request joins at each step, and each must get the tokens that it gets alone from `reference`.
EngineStatistics expect_as_alone(const CompiledModel& model, const CompiledModel& reference,
                                 const EngineOptions& options = {.step_rows = 24});

/// Every page or slot that changes hands, and every buffer that is freed, is filled with NaN.
CompiledModel poisoned(const fs::path& path, std::optional<std::int64_t> tokens = {}, Options options = exact());

}  // namespace nibble::test
