#pragma once

#include "graph/ocl/stream.hpp"
#include "kernel_selector/sample/logprobs.hpp"
#include "nibble/generator.hpp"

namespace nibble::llm {

/// Computes one step's log probabilities on the device, so that only they come to the host and not the logits.
class Scorer {
 public:
  /// Forgets the last step's.
  void begin(std::int64_t vocabulary) { wanted_ = {vocabulary}; }
  /// `token` is as in selector::Score.
  void add(std::int64_t row, std::int64_t token, std::int64_t top);
  /// Appends what has been added to words that are bound for the device.
  void append(std::vector<std::int32_t>& words);
  /// Queues it, once those words are on their way into `words` and the draws are queued.
  void enqueue(ocl::Stream& stream, const ocl::Buffer& logits, const ocl::Buffer& words, const ocl::Buffer& drawn);
  /// Once that is done: the results in the order of `add`. `drawn` has the step's tokens.
  std::vector<TokenLogprobs> read(ocl::Stream& stream, std::span<const std::int32_t> drawn) const;

 private:
  std::int32_t output_words() const { return wanted_.scores.empty() ? 0 : wanted_.scores.back().output_end(); }

  selector::Logprobs wanted_;
  ocl::Buffer working_, output_;
};

}  // namespace nibble::llm
