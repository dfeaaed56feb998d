#pragma once

#include <set>

#include "graph/ocl/stream.hpp"
#include "kernel_selector/sample/sample.hpp"

namespace nibble::llm {

/// Chooses tokens on the device, for many rows of logits at once.
class Sampler {
 public:
  /// Draws, by the name of the kernel that is to make them.
  using Draws = std::map<std::string_view, selector::Sample>;

  Sampler(ocl::Stream& stream, std::int64_t vocabulary) : stream_(stream), vocabulary_(vocabulary) {}

  /// A draw gets the kernel that it would get alone, so its company cannot change its token. Any thread may ask.
  std::string_view kernel_for(const selector::Draw& draw) const;

  /// A Draw::seen_slot in which these tokens have occurred. It is free again when the last copy goes.
  std::shared_ptr<const std::int32_t> remember(std::span<const std::int64_t> tokens);

  /// Appends the draws to words that are bound for the device, and notes where.
  static void append(Draws& draws, std::vector<std::int32_t>& words);
  /// Queues them, once those words are on their way into `words`. The tokens go to `drawn`.
  void enqueue(const Draws& draws, const ocl::Buffer& logits, const ocl::Buffer& words, const ocl::Buffer& drawn);

 private:
  ocl::Stream& stream_;
  std::int64_t vocabulary_;
  ocl::Buffer seen_, states_;
  std::vector<std::weak_ptr<const std::int32_t>> seen_slots_;
  /// The plans whose programs have been built side by side, by kernel and launches.
  std::set<std::pair<std::string_view, std::size_t>> built_;
};

}  // namespace nibble::llm
