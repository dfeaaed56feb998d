#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "nibble/generator.hpp"

namespace nibble {

struct EngineOptions {
  /// The most rows in one step. Each sequence that is decoding takes one, and prompts share the rest.
  std::int64_t step_rows = 512;
  /// The most requests that run at once, up to 4096; the others wait.
  std::int64_t max_sequences = 256;
  /// Whether a prompt takes the start that it shares with a recent text from the KV cache.
  bool prefix_caching = true;
  DraftOptions draft = {};
};

using RequestId = std::int64_t;

/// The tokens that may come next: token t if bit t % 32 of word t / 32 is set. It has just enough words for the logits.
using TokenMask = std::span<const std::uint32_t>;

/// News of one request: a token, its end, or both. Each request ends exactly once.
struct EngineEvent {
  enum class End : std::uint8_t { length, stop_token, cancelled, failed };

  RequestId request = 0;
  std::optional<std::int64_t> token = {};
  std::optional<End> end = {};
  /// How many of the prompt's tokens were in the KV cache already.
  std::int64_t cached_tokens = 0;
  /// With End::failed, the Error.
  std::exception_ptr error = {};
  /// If the options ask for them: the token's, and in the request's first event the prompt's.
  std::optional<TokenLogprobs> logprobs = {};
  std::vector<TokenLogprobs> prompt_logprobs = {};
};

struct EngineStatistics {
  std::int64_t running = 0, waiting = 0;
  std::int64_t steps = 0;
  /// The rows that the steps have computed, and how often a sequence gave up its pages to an older one.
  std::int64_t computed_tokens = 0, preemptions = 0;
  /// The model's KV cache, of which other engines and requests may hold some. A page has 32 tokens of all layers with
  /// one kind of window, and is either used by a sequence, cached for later prompts, or free.
  std::int64_t used_pages = 0, cached_pages = 0, free_pages = 0, kv_cache_bytes = 0;
  /// The host's time in `step`: handing the model's kernels to the driver, waiting for the device or for masks, and all
  /// the rest.
  double launch_seconds = 0, wait_seconds = 0, host_seconds = 0;
  /// The rows that were computed in vain, because their request's mask came too late for the step.
  std::int64_t late_masks = 0;
  /// The draft tokens that steps have checked and accepted, and the drafts that the draft model could not finish.
  std::int64_t drafted_tokens = 0, accepted_tokens = 0, failed_drafts = 0;
};

/// Generates for many requests at once on a stateful language model, by continuous batching. They join and leave at any
/// step, each with options of its own:
///
///     const RequestId id = engine.add(prompt, {.max_new_tokens = 64});
///     while (!engine.idle())
///       for (const EngineEvent& event : engine.step()) ...
///
/// Copies refer to the same engine. One thread at a time may call `step`, and any thread the rest.
class Engine {
 public:
  class Impl;

  explicit Engine(const CompiledModel& model, const EngineOptions& options = {});

  /// Fails at once on bad options, and on a prompt that the KV cache could never hold. An answer that outgrows
  /// Options::kv_cache_tokens all by itself ends with End::length.
  ///
  /// With `allowed`, the mask for its first token, the request is constrained: after each token it needs an `allow`.
  RequestId add(std::span<const std::int64_t> prompt, const GenerationOptions& options = {}, TokenMask allowed = {});
  /// Gives a constrained request the mask for the token after the last one that `step` has returned. The model does not
  /// wait for it, and other requests only for as long as that costs them nothing: then this one sits out until it
  /// comes. One that has ended is left alone.
  void allow(RequestId request, TokenMask allowed);
  /// The next `step` ends the request, and what it has computed stays cached. One that has ended is left alone.
  void cancel(RequestId request);

  /// Waits for one step, with the next queued behind it, and returns what has happened. That is nothing for a step in
  /// the middle of a prompt, or after a short wait if all requests lack their masks, and with drafts it may be several
  /// tokens of one request. A failure ends the requests that it concerns, and is not thrown.
  std::vector<EngineEvent> step();
  /// Whether every request's end has been returned, and the device has nothing left to do.
  bool idle() const;

  /// As of the last `step`.
  EngineStatistics statistics() const;
  /// Whether requests share steps or take turns, and why.
  std::string batching() const;

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace nibble
