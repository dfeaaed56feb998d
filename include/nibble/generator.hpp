#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "nibble/compiled_model.hpp"

namespace nibble {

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
};

struct Generation {
  enum class End : std::uint8_t { length, stop_token, callback };

  std::vector<std::int64_t> tokens;
  End end = End::length;
  /// When each token reached the host, in seconds from the call.
  std::vector<double> times;
  /// How many of the prompt's tokens were in the KV cache already.
  std::int64_t reused_tokens = 0;
};

/// Generates for one sequence of a stateful language model: an Engine with one request, behind a blocking call. One
/// thread at a time may use it.
class Generator {
 public:
  /// Gets each token as it arrives, and returns false to stop.
  using OnToken = std::function<bool(std::int64_t token)>;

  explicit Generator(const CompiledModel& model);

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
