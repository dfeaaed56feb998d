#include "nibble/generator.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/fail.hpp"
#include "src/llm/sampler.hpp"
#include "src/llm/step_inputs.hpp"
#include "src/plugin/impl.hpp"

namespace nibble {
namespace {

void check_options(const GenerationOptions& options) {
  if (options.max_new_tokens < 0) fail("max_new_tokens cannot be {}", options.max_new_tokens);
  if (options.prefill_chunk < 1) fail("prefill_chunk cannot be {}", options.prefill_chunk);
  if (!std::isfinite(options.temperature) || options.temperature < 0)
    fail("the temperature cannot be {}", options.temperature);
  if (options.top_k < 0) fail("top_k cannot be {}", options.top_k);
  if (!(options.top_p > 0 && options.top_p <= 1)) fail("top_p must be above 0 and at most 1, not {}", options.top_p);
  if (!std::isfinite(options.repetition_penalty) || options.repetition_penalty <= 0)
    fail("the repetition penalty cannot be {}", options.repetition_penalty);
}

}  // namespace

class Generator::Impl {
 public:
  explicit Impl(const CompiledModel& model)
      : request(model.create_infer_request()), network_(request.impl().network), inputs_(network_) {
    vocabulary_ = model.outputs()[0].shape->back();
    if (vocabulary_ <= 0 || vocabulary_ > 1 << 30) fail("generation needs logits of a fixed width");
    network_.want_last_position_only(true);
    // Taking a step back out of a plain variable is a copy, and such a model infers shapes for every token anyway.
    looks_ahead_ = inputs_.can_come_from_device() && !network_.state().has_plain_variables();
    if (!looks_ahead_) own_token_ = network_.stream().runtime().allocate(sizeof(std::int64_t));
  }

  Generation generate(std::span<const std::int64_t> prompt, const GenerationOptions& options, const OnToken& on_token) {
    check_options(options);
    if (prompt.empty()) fail("the prompt has no tokens");
    for (const std::int64_t token : prompt) {
      if (token < 0 || token >= vocabulary_)
        fail("token {} is outside the model's vocabulary of {}", token, vocabulary_);
    }
    if (options.max_new_tokens == 0) return {};
    try {
      return run(prompt, options, on_token);
    } catch (...) {
      // The KV cache may hold a step whose token never arrived.
      reset();
      throw;
    }
  }

  void reset() {
    request.reset_state();
    context.clear();
  }

  InferRequest request;
  std::vector<std::int64_t> context;

 private:
  void step(std::span<const std::int64_t> tokens) {
    inputs_.set(tokens, std::ssize(context));
    request.impl().enqueue();
    context.insert(context.end(), tokens.begin(), tokens.end());
  }

  const graph::StepRules& rules() const { return network_.program().graph().step_rules; }

  /// Whether what has been computed also holds for a text of that length.
  bool holds_for(std::int64_t length) const { return rules().cannot_cut.empty() && rules().regime(length) == regime_; }

  /// A recurrent state, or a cache that is cut to a window, can only go on or start anew.
  bool holds_every_token() const {
    for (std::size_t i = 0; i < network_.program().graph().variables.size(); ++i) {
      if (network_.state().tokens(i) != std::ssize(context)) return false;
    }
    return true;
  }

  /// Returns how many tokens were in the cache already. The last is always computed, for its logits.
  std::int64_t prefill(std::span<const std::int64_t> prompt, const GenerationOptions& options) {
    auto shared = std::ranges::mismatch(context, prompt.first(prompt.size() - 1)).in1 - context.begin();
    if (shared < std::ssize(context) && !holds_every_token()) shared = 0;
    if (!holds_for(std::ssize(prompt))) shared = 0;
    if (shared == 0) reset();
    // Every length of a regime computes the same, so this one serves until the regime changes.
    regime_ = rules().regime(std::ssize(prompt));
    inputs_.set_text_length(std::ssize(prompt));
    request.trim_state(std::ssize(context) - shared);
    context.resize(static_cast<std::size_t>(shared));
    network_.state().caches().reserve(std::ssize(prompt) + std::min<std::int64_t>(options.max_new_tokens, 256));
    const std::size_t chunk = rules().cannot_cut.empty() ? options.prefill_chunk : prompt.size();
    for (auto rest = prompt.subspan(context.size()); !rest.empty(); rest = prompt.subspan(context.size())) {
      step(rest.first(std::min(rest.size(), chunk)));
    }
    return shared;
  }

  Generation run(std::span<const std::int64_t> prompt, const GenerationOptions& options, const OnToken& on_token) {
    const auto start = std::chrono::steady_clock::now();
    network_.cancel(false);
    const selector::Sample settings{vocabulary_,          options.temperature,        options.top_k,
                                    options.top_p,        options.repetition_penalty, options.seed,
                                    inputs_.token_type(), inputs_.position_type()};
    llm::Sampler sampler(network_.stream(), settings, prompt, looks_ahead_ ? inputs_.token_buffer() : own_token_,
                         inputs_.position_buffer());
    Generation result;
    result.reused_tokens = prefill(prompt, options);
    sampler.enqueue(network_.output(0).held, std::ssize(context));

    while (true) {
      const bool more = std::ssize(result.tokens) + 1 < options.max_new_tokens;
      const bool goes_on = holds_for(std::ssize(context) + 1);
      // The first token is not kept waiting while the steps of one token are selected and built.
      const bool ahead = more && goes_on && looks_ahead_ && !result.tokens.empty();
      if (ahead) {
        inputs_.set_from_device(std::ssize(context));
        request.impl().enqueue();
        sampler.enqueue(network_.output(0).held, std::ssize(context) + 1);
      }
      const std::int64_t token = sampler.receive();
      result.tokens.push_back(token);
      result.times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
      if (on_token && !on_token(token)) result.end = Generation::End::callback;
      if (std::ranges::count(options.stop_tokens, token) > 0) result.end = Generation::End::stop_token;
      if (!more || result.end != Generation::End::length) {
        if (ahead) request.trim_state(1);
        return result;
      }
      if (ahead) {
        context.push_back(token);
        continue;
      }
      if (goes_on) {
        step({&token, 1});
      } else {
        std::vector<std::int64_t> text = context;
        text.push_back(token);
        prefill(text, options);
      }
      sampler.enqueue(network_.output(0).held, std::ssize(context));
    }
  }

  graph::Network& network_;
  llm::StepInputs inputs_;
  std::int64_t vocabulary_;
  /// Of the tokens in the KV cache.
  std::int64_t regime_ = 0;
  bool looks_ahead_;
  ocl::Buffer own_token_;
};

Generator::Generator(const CompiledModel& model) : impl_(std::make_shared<Impl>(model)) {}

Generation Generator::generate(std::span<const std::int64_t> prompt, const GenerationOptions& options,
                               const OnToken& on_token) {
  // The prompt may be the context itself, which changes.
  return impl_->generate(std::vector(prompt.begin(), prompt.end()), options, on_token);
}

const std::vector<std::int64_t>& Generator::context() const { return impl_->context; }

void Generator::reset() { impl_->reset(); }

InferRequest Generator::request() const { return impl_->request; }

}  // namespace nibble
