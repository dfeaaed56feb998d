#include "src/ranks/engine_part.hpp"

#include "src/llm/engine.hpp"
#include "src/ranks/team.hpp"

namespace nibble::ranks {
namespace {

EngineEvent current_failure(RequestId request) {
  return {.request = request, .end = EngineEvent::End::failed, .error = std::current_exception()};
}

struct OwnedPart {
  OwnedPart(const CompiledModel& model, const EngineOptions& options) : engine(model.create_infer_request(), options) {}
  Engine::Impl engine;
  EnginePart part{engine};
};

}  // namespace

StepReply EnginePart::step(const StepOrder& order) {
  StepReply reply;
  for (const auto& [id, prompt, options, mask] : order.added) {
    try {
      const RequestId own = engine_.add(prompt, options, mask);
      own_ids_[id] = own, common_ids_[own] = id;
    } catch (const Error&) {
      reply.events.push_back(current_failure(id));
    }
  }
  for (const auto& [id, mask] : order.masks) {
    if (own_ids_.contains(id)) engine_.allow(own_ids_.at(id), mask);
  }
  for (const RequestId id : order.cancelled) {
    if (own_ids_.contains(id)) engine_.cancel(own_ids_.at(id));
  }
  for (EngineEvent& event : engine_.step()) {
    const RequestId own = std::exchange(event.request, common_ids_.at(event.request));
    if (event.end) own_ids_.erase(event.request), common_ids_.erase(own);
    reply.events.push_back(std::move(event));
  }
  reply.statistics = engine_.statistics();
  return reply;
}

void follow(const CompiledModel& model) {
  std::map<std::int64_t, OwnedPart> parts;
  Team::of(*model.impl().program)->follow([&](const std::string& message) {
    const auto order = from_message<StepOrder>(message);
    std::erase_if(parts, [&](const auto& entry) { return std::ranges::count(order.living, entry.first) == 0; });
    StepReply reply;
    try {
      if (!order.added.empty()) parts.try_emplace(order.engine, model, order.options);
    } catch (const Error&) {
      for (const StepOrder::Request& request : order.added) reply.events.push_back(current_failure(request.id));
    }
    if (parts.contains(order.engine)) reply = parts.at(order.engine).part.step(order);
    return to_message(reply);
  });
}

}  // namespace nibble::ranks
