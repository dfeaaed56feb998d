#pragma once

#include <map>

#include "src/ranks/messages.hpp"

namespace nibble::ranks {

/// One rank's requests in a spread engine. They run in an ordinary engine, which numbers them in its own way.
class EnginePart {
 public:
  explicit EnginePart(Engine::Impl& engine) : engine_(engine) {}

  StepReply step(const StepOrder& order);

 private:
  Engine::Impl& engine_;
  std::map<RequestId, RequestId> own_ids_, common_ids_;
};

/// What a rank other than 0 does with a split model: it serves its experts, and runs its part of each engine.
void follow(const CompiledModel& model);

}  // namespace nibble::ranks
