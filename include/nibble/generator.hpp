#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "nibble/compiled_model.hpp"

namespace nibble {

/// The layers in which each of a picture's rows sees all the others, in spite of order and window: none, those with a
/// sliding window (the larger Gemma 4 models), or all (Gemma 3).
enum class LookAhead : std::uint8_t { never, in_windows, everywhere };

/// Rows that the model reads in place of the embeddings of some of the prompt's tokens, as for a picture.
struct PromptEmbeddings {
  /// The first of those tokens, counted from 0.
  std::int64_t start = 0;
  /// f32 [count, width].
  Tensor rows = {};
  /// Only for a model whose positions have several axes (M-RoPE): each row's time, height and width as integers
  /// [3, count], counted from the position at `start`. The text goes on after the largest.
  Tensor positions = {};
  /// Rows that look ahead are computed in one step, however many they are. A token must follow them.
  LookAhead look_ahead = LookAhead::never;
};

struct GenerationOptions {
  std::int64_t max_new_tokens = 128;
  /// Generation ends with the first of these, which is part of the result.
  std::vector<std::int64_t> stop_tokens = {};

  /// 0 always takes the most likely token.
  float temperature = 0;
  /// Only the k most likely tokens can be drawn; 0 for all.
  std::int64_t top_k = 0;
  /// Of those, only the fewest whose probabilities add up to this.
  float top_p = 1;
  /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the answer.
  float repetition_penalty = 1;
  std::uint64_t seed = 0;

  /// The most prompt tokens in one inference, which bounds the working memory.
  std::int64_t prefill_chunk = 512;

  /// After top-k and top-p, only tokens with at least this share of the most likely one's probability can be drawn.
  float min_p = 0;
  /// Subtracted from the logit of a token that is in the answer: the first once, the second for each time it is there.
  float presence_penalty = 0, frequency_penalty = 0;
  /// Added to these tokens' logits, after the repetition penalty. Minus infinity rules a token out.
  std::map<std::int64_t, float> logit_bias = {};
  /// No stop token is drawn until the answer has this many others.
  std::int64_t min_new_tokens = 0;

  /// Asks for the TokenLogprobs of the answer's tokens, with this many of the most likely ones, up to 20.
  std::optional<std::int64_t> logprobs = {};
  /// The same for the prompt's tokens but the first. Such a prompt takes nothing from the KV cache.
  std::optional<std::int64_t> prompt_logprobs = {};

  /// In the prompt's order, for a folder with openvino_language_model.xml. They are copied.
  std::vector<PromptEmbeddings> embeddings = {};
};

/// The model's own natural log probabilities at one place in a text, which no option or mask changes.
struct TokenLogprobs {
  std::int64_t token = 0;
  float logprob = 0;
  /// The most likely tokens with theirs, the likeliest first.
  std::vector<std::pair<std::int64_t, float>> top = {};
};

/// Speculative decoding: a step also checks a draft of the next tokens, and keeps those that the model would have
/// chosen anyway. It changes the time that an answer takes, and not its tokens.
struct DraftOptions {
  /// Drafts what followed the last time that the text's end came up,
  bool lookup = false;
  /// or with a small model that has the same tokenizer.
  std::optional<CompiledModel> model = {};
  /// Always drafts so many tokens, from 1 to 7. By default as many are drafted as pay, which may be none.
  std::optional<std::int64_t> tokens = {};
};

struct Generation {
  enum class End : std::uint8_t { length, stop_token, callback };

  std::vector<std::int64_t> tokens;
  End end = End::length;
  /// When each token reached the host, in seconds from the call.
  std::vector<double> times;
  /// How many of the prompt's tokens were in the KV cache already.
  std::int64_t reused_tokens = 0;
  /// Empty unless the options ask for them.
  std::vector<TokenLogprobs> logprobs = {}, prompt_logprobs = {};
  /// The model's inferences, those of the prompt included; the draft tokens in them, and how many of those it accepted.
  std::int64_t steps = 0, drafted_tokens = 0, accepted_tokens = 0;
};

/// Generates for one sequence of a stateful language model: an Engine with one request, behind a blocking call. One
/// thread at a time may use it.
class Generator {
 public:
  /// Gets each token as it arrives, and returns false to stop.
  using OnToken = std::function<bool(std::int64_t token)>;

  explicit Generator(const CompiledModel& model);
  Generator(const CompiledModel& model, const DraftOptions& draft);

  /// Continues `prompt`, the whole text so far. The start that it shares with the last call's text is not computed
  /// again.
  Generation generate(std::span<const std::int64_t> prompt, const GenerationOptions& options = {},
                      const OnToken& on_token = {});

  /// Called between the steps of `generate`, those of a long prompt included. What it throws ends the call, and
  /// like any failure empties the context.
  void set_step_callback(std::function<void()> callback);

  /// The tokens in the KV cache.
  const std::vector<std::int64_t>& context() const;
  void reset();

  /// For profiling and inspecting the state. Changing the state through it needs a `reset` afterwards.
  InferRequest request() const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace nibble
