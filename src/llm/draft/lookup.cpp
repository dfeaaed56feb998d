#include "src/llm/draft/lookup.hpp"

#include <bit>
#include <utility>

namespace nibble::llm {
namespace {

std::uint64_t hash_of(Tokens gram) {
  std::uint64_t hash = gram.size();
  for (const Token token : gram) hash = (std::rotl(hash, 23) + static_cast<std::uint64_t>(token)) * 0x9e3779b97f4a7c15U;
  return hash;
}

/// How many tokens before `place` are the text's last, up to `most`.
std::size_t match_length(Tokens text, std::size_t place, std::size_t most) {
  std::size_t length = 0;
  while (length < std::min(place, most) && text[place - 1 - length] == text[text.size() - 1 - length]) ++length;
  return length;
}

}  // namespace

std::size_t TextIndex::class_of(std::size_t matched) { return std::bit_width(std::min(matched, long_match)) - 2; }

void TextIndex::extend(Tokens text, std::int64_t first_judged) {
  while (indexed_ < text.size()) {
    if (matched_ > 0) {
      const bool hit = text[source_++] == text[indexed_];
      if (std::cmp_greater_equal(indexed_, first_judged)) rates_[class_of(matched_)].add(hit);
      matched_ = hit ? matched_ + 1 : 0;
    }
    const Tokens known = text.first(++indexed_);
    for (const std::size_t length : gram_lengths) {
      if (length > indexed_) continue;
      const std::size_t earlier = std::exchange(places_[hash_of(known.last(length))], indexed_);
      // A place that has been right so far is left only for a longer match.
      if (const std::size_t found = match_length(known, earlier, long_match); found >= length && found > matched_)
        source_ = earlier, matched_ = found;
    }
  }
}

std::vector<double> TextIndex::chances(std::int64_t most) const {
  std::vector<double> chances;
  for (double chance = 1; matched_ > 0 && std::ssize(chances) < most;)
    chances.push_back(chance *= rates_[class_of(matched_ + chances.size())].chance());
  return chances;
}

std::vector<Token> TextIndex::continuation(Tokens text, std::size_t count) const {
  std::vector<Token> tokens;
  // A loop that is shorter than the draft goes round again.
  while (matched_ > 0 && tokens.size() < count) tokens.push_back(text[source_ + tokens.size() % (indexed_ - source_)]);
  return tokens;
}

std::vector<double> Lookup::chances(Sequence& sequence, std::int64_t most) {
  if (!sequence.index) sequence.index = std::make_shared<TextIndex>();
  sequence.index->extend(sequence.tokens, sequence.prompt_size);
  return sequence.index->chances(most);
}

std::vector<std::vector<Token>> Lookup::draft(std::span<const Wish> wishes) {
  std::vector<std::vector<Token>> drafts;
  for (const auto& [sequence, tokens] : wishes)
    drafts.push_back(sequence->index->continuation(sequence->tokens, static_cast<std::size_t>(tokens)));
  return drafts;
}

}  // namespace nibble::llm
