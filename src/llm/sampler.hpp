#pragma once

#include <set>

#include "kernel_selector/sample/sample.hpp"
#include "src/llm/device_rows.hpp"
#include "src/llm/sequence.hpp"

namespace nibble::llm {

/// Chooses tokens on the device, for many rows of logits at once.
class Sampler {
 public:
  /// Draws, by their round and the name of the kernel that is to make them. A round sees the tokens of those before it.
  using Draws = std::map<std::pair<std::int64_t, std::string_view>, selector::Sample>;

  Sampler(ocl::Stream& stream, std::int64_t vocabulary) : stream_(stream), vocabulary_(vocabulary) {}

  /// A draw gets the kernel that it would get alone, so its company cannot change its token. Any thread may ask.
  std::string_view kernel_for(const selector::Draw& draw) const;

  /// Sets a new sequence's `draw` and `sampling_kernel` from its options. Any thread may ask.
  void prepare(Sequence& sequence) const;
  /// The draw of the token at `position`, but for its row, its token's slot and its mask. The first one puts what the
  /// sequence's penalties need on the device, where each draw brings it up to date.
  selector::Draw draw_of(Sequence& sequence, std::int64_t position);

  /// Appends the draws to words that are bound for the device, and notes where.
  static void append(Draws& draws, std::vector<std::int32_t>& words);
  /// Queues them, once those words are on their way into `words`. The tokens go to `drawn`.
  void enqueue(const Draws& draws, const ocl::Buffer& logits, const ocl::Buffer& words, const ocl::Buffer& drawn);

 private:
  Tensor seen_row(const Sequence& sequence) const;
  Tensor offset_row(const Sequence& sequence) const;

  ocl::Stream& stream_;
  std::int64_t vocabulary_;
  DeviceRows seen_, offsets_;
  ocl::Buffer states_;
  /// The plans whose programs have been built side by side, by kernel and launches.
  std::set<std::pair<std::string_view, std::size_t>> built_;
};

}  // namespace nibble::llm
