#pragma once

#include <array>
#include <unordered_map>

#include "src/llm/draft/drafter.hpp"

namespace nibble::llm {

/// Follows a growing text, and knows an earlier place that ends with the same n-gram as the text does.
class TextIndex {
 public:
  /// Takes in the tokens that are new. From `first_judged` on it notes whether it would have guessed them, so it learns
  /// what its drafts are worth without any being tried.
  void extend(Tokens text, std::int64_t first_judged);
  /// As Drafter's. Both are empty if there is no such place.
  std::vector<double> chances(std::int64_t most) const;
  std::vector<Token> continuation(Tokens text, std::size_t count) const;

 private:
  static constexpr std::array<std::size_t, 3> gram_lengths{8, 4, 2};
  static constexpr std::size_t long_match = 16;
  static std::size_t class_of(std::size_t matched);

  /// By an n-gram's hash, the place after its latest occurrence.
  std::unordered_map<std::uint64_t, std::size_t> places_;
  /// The `matched_` tokens before `source_` are the last of the `indexed_` ones.
  std::size_t indexed_ = 0, source_ = 0, matched_ = 0;
  /// After matches of 2 or 3 tokens, 4 to 7, 8 to 15, and more.
  std::array<HitRate, 4> rates_{HitRate(0.3), HitRate(0.5), HitRate(0.7), HitRate(0.9)};
};

/// Prompt lookup: drafts what followed the last time that the text's end came up, in the prompt or the answer.
class Lookup final : public Drafter {
 public:
  std::vector<double> chances(Sequence& sequence, std::int64_t most) override;
  std::vector<std::vector<Token>> draft(std::span<const Wish> wishes) override;
};

}  // namespace nibble::llm
