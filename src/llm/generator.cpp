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
    checkpoint_.reset();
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
    const auto reusable = [&](const llm::KeptText& other) {
      return reusable_tokens(other, text, sequence.regime, engine_.network(), tables);
    };
    std::shared_ptr<llm::PageTable>& own = request.impl().caches.only_sequence();
    kept.table = own;
    if (checkpoint_ && reusable(*checkpoint_) == 0) checkpoint_.reset();
    if (checkpoint_ && reusable(*checkpoint_) > reusable(kept)) {
      kept = *checkpoint_;
      kept.table = own = tables.fork(*checkpoint_->table);
    }
    sequence.table = own;
    rewind(kept, reusable(kept), engine_.network(), tables);
    plan_checkpoint(sequence, engine_.network().program());
    kept.regime = sequence.regime;
    context.assign(sequence.tokens.begin(), sequence.tokens.begin() + std::ssize(kept.tokens));
  }

  void offer(llm::Sequence& sequence, bool /*last*/) override {
    const llm::Tokens added = sequence.computed_text().subspan(kept.tokens.size());
    kept.tokens.insert(kept.tokens.end(), added.begin(), added.end());
    context.insert(context.end(), sequence.tokens.begin() + std::ssize(context),
                   sequence.tokens.begin() + sequence.computed);
    for (llm::KeptText& start : take_checkpoints(sequence, request.impl().pages->tables))
      checkpoint_ = std::move(start);
  }

  bool shed() override { return std::exchange(checkpoint_, std::nullopt).has_value(); }

  /// For a model with recurrent states, the kept text up to shortly before the end of its last prompt.
  std::optional<llm::KeptText> checkpoint_;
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
