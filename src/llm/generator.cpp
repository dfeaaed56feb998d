#include "nibble/generator.hpp"

#include <chrono>
#include <limits>

#include "src/llm/engine.hpp"
#include "src/llm/snapshots.hpp"

namespace nibble {

/// An engine with one request at a time, whose state is that of the InferRequest. It reuses only its own last text, so
/// what other requests do cannot change a bit of its result.
class Generator::Impl final : llm::TextCache {
 public:
  Impl(const CompiledModel& model, const DraftOptions& draft)
      : request(model.create_infer_request()),
        engine_(request, {.step_rows = std::numeric_limits<std::int32_t>::max(), .max_sequences = 1, .draft = draft},
                this) {
    engine_.feed().restore_presets();
  }

  Generation generate(std::span<const std::int64_t> prompt, const GenerationOptions& options, const OnToken& on_token) {
    request.impl().worker.require_idle();
    engine_.network().cancel(false);
    request.impl().forget_outputs();
    const EngineStatistics before = engine_.statistics();
    const RequestId id = engine_.add(prompt, options);
    try {
      Generation result = run(on_token);
      finish(id);
      const EngineStatistics after = engine_.statistics();
      result.steps = after.steps - before.steps;
      result.drafted_tokens = after.drafted_tokens - before.drafted_tokens;
      result.accepted_tokens = after.accepted_tokens - before.accepted_tokens;
      return result;
    } catch (...) {
      finish(id);
      reset();
      throw;
    }
  }

  void reset() {
    request.reset_state();
    kept.tokens.clear();
    context.clear();
  }

  InferRequest request;
  llm::KeptText kept;
  /// The kept text, with the prompt's own tokens where that has the keys of embeddings.
  std::vector<llm::Token> context;
  std::function<void()> on_step;

 private:
  Generation run(const OnToken& on_token) {
    const auto start = std::chrono::steady_clock::now();
    Generation result;
    while (true) {
      for (EngineEvent& event : engine_.step()) {
        if (event.error) std::rethrow_exception(event.error);
        result.reused_tokens = event.cached_tokens;
        if (!event.prompt_logprobs.empty()) result.prompt_logprobs = std::move(event.prompt_logprobs);
        if (event.logprobs) result.logprobs.push_back(std::move(*event.logprobs));
        if (event.token) {
          result.tokens.push_back(*event.token);
          result.times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
          if (on_token && !on_token(*event.token)) result.end = Generation::End::callback;
        }
        if (event.end == EngineEvent::End::stop_token) result.end = Generation::End::stop_token;
        if (event.end || result.end != Generation::End::length) return result;
      }
      if (on_step) on_step();
    }
  }

  /// Takes back a step that was queued ahead.
  void finish(RequestId id) {
    engine_.cancel(id);
    while (!engine_.idle()) engine_.step();
    engine_.feed().restore_presets();
    kept.table.reset();
  }

  void restore(llm::Sequence& sequence, llm::Tokens text) override {
    llm::PageTables& tables = request.impl().pages->tables;
    sequence.table = kept.table = request.impl().caches.only_sequence();
    rewind(kept, reusable_tokens(kept, text, sequence.regime, engine_.network(), tables), engine_.network(), tables);
    kept.regime = sequence.regime;
    context.resize(kept.tokens.size());
  }

  void offer(llm::Sequence& sequence, bool /*last*/) override {
    const llm::Tokens added = sequence.computed_text().subspan(kept.tokens.size());
    kept.tokens.insert(kept.tokens.end(), added.begin(), added.end());
    context.insert(context.end(), sequence.tokens.begin() + std::ssize(context),
                   sequence.tokens.begin() + sequence.computed);
  }

  Engine::Impl engine_;
};

Generator::Generator(const CompiledModel& model) : Generator(model, {}) {}

Generator::Generator(const CompiledModel& model, const DraftOptions& draft)
    : impl_(std::make_shared<Impl>(model, draft)) {}

Generation Generator::generate(std::span<const std::int64_t> prompt, const GenerationOptions& options,
                               const OnToken& on_token) {
  return impl_->generate(prompt, options, on_token);
}

void Generator::set_step_callback(std::function<void()> callback) { impl_->on_step = std::move(callback); }

const std::vector<std::int64_t>& Generator::context() const { return impl_->context; }

void Generator::reset() { impl_->reset(); }

InferRequest Generator::request() const { return impl_->request; }

}  // namespace nibble
