#pragma once

#include <chrono>

#include "graph/ocl/pinned.hpp"
#include "src/llm/sampler.hpp"
#include "src/llm/scorer.hpp"
#include "src/llm/step_layout.hpp"

namespace nibble::llm {

struct PlainValues {
  graph::State::Values values;
};

/// Has a network use a sequence's plain variables while it lives, or its own if there are none.
class BorrowedState {
 public:
  BorrowedState(graph::State& state, PlainValues* plain) : state_(state), plain_(plain) { swap(); }
  ~BorrowedState() { swap(); }
  BorrowedState(const BorrowedState&) = delete;
  BorrowedState& operator=(const BorrowedState&) = delete;

 private:
  void swap() {
    if (plain_ != nullptr) state_.swap(plain_->values);
  }

  graph::State& state_;
  PlainValues* plain_;
};

/// Carries out the scheduler's steps on the device: one upload, the model, the sampler, one download. Two steps may be
/// under way, and they end in order. The copies go through a queue of their own, beside the other step's kernels: among
/// those, they would leave the device idle for about 7 µs a step.
class StepRunner {
 public:
  StepRunner(graph::Network& network, std::int64_t most_draws);

  ModelFeed& feed() { return feed_; }
  const Sampler& sampler() const { return sampler_; }

  /// What Scheduler::completed takes. The tokens are valid until the next `wait`.
  struct Result {
    std::span<const std::int32_t> drawn;
    std::vector<TokenLogprobs> logprobs;
  };

  /// If the batch `draws_later`, this queues only the model, and the next step must wait for `enqueue_draws`.
  void enqueue(const Batch& batch);
  /// If this fails, the step is gone.
  void enqueue_draws(const Batch& batch);
  /// Waits for the oldest step.
  Result wait();

  /// In the network's `enqueue`, and in `wait`.
  std::chrono::duration<double> launching{}, waiting{};

 private:
  /// The memory of one step.
  struct Slot {
    /// The model may be reading its words while those of a later sampler go up.
    ocl::Buffer later_words, drawn;
    /// These two have one for each part of the model.
    std::vector<ocl::Buffer> words;
    std::vector<ocl::Event> done;
    StepLayout layout = {};
    Scorer scorer;
    std::int64_t draws = 0;
    std::vector<Tensor> uploads;
  };

  Sampler::Draws append_draws(const Batch& batch, Slot& slot, std::vector<std::int32_t>& words);
  void upload(std::span<const std::int32_t> words, std::size_t part, ocl::Buffer& buffer);
  std::optional<graph::Arrival> set_inputs(const StepLayout& layout, std::int64_t rows_at);
  void sample(const Sampler::Draws& draws, Slot& slot, const ocl::Buffer& words);
  void abandon(const Batch& batch);

  graph::Network& network_;
  /// The part that gives the logits, and its stream.
  std::size_t part_;
  ocl::Stream& stream_;
  /// For each part.
  std::deque<ocl::Stream> copies_;
  ModelFeed feed_;
  Sampler sampler_;
  std::optional<ocl::PinnedMemory> host_words_;
  ocl::PinnedMemory host_drawn_;
  std::array<Slot, 2> slots_;
  /// Of the step whose model was queued last.
  const Slot* latest_ = nullptr;
  std::size_t sent_ = 0, received_ = 0;
};

}  // namespace nibble::llm
