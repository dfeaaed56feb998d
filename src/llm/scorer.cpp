#include "src/llm/scorer.hpp"

#include <algorithm>
#include <bit>

#include "src/llm/words.hpp"

namespace nibble::llm {

void Scorer::add(std::int64_t row, std::int64_t token, std::int64_t top) {
  wanted_.scores.push_back({static_cast<std::int32_t>(row), static_cast<std::int32_t>(token),
                            static_cast<std::int32_t>(std::min(top, wanted_.vocabulary)), output_words()});
}

void Scorer::append(std::vector<std::int32_t>& words) { wanted_.scores_at = append_words(words, wanted_.scores); }

void Scorer::enqueue(ocl::Stream& stream, const ocl::Buffer& logits, const ocl::Buffer& words,
                     const ocl::Buffer& drawn) {
  if (wanted_.scores.empty()) return;
  const ocl::Runtime& runtime = stream.runtime();
  runtime.reserve(working_, std::bit_ceil(static_cast<std::size_t>(wanted_.working_bytes())));
  runtime.reserve(output_, std::bit_ceil(byte_size(DataType::i32, {output_words()})));
  stream.run(plan(wanted_, runtime.caps()), {{&logits, &words, &working_, &drawn}, {&output_}});
}

std::vector<TokenLogprobs> Scorer::read(ocl::Stream& stream, std::span<const std::int32_t> drawn) const {
  if (wanted_.scores.empty()) return {};
  const Tensor output(DataType::i32, {output_words()});
  stream.download(output_, output);
  std::vector<TokenLogprobs> results;
  for (const selector::Score& score : wanted_.scores) {
    const std::int32_t* words = output.data<std::int32_t>() + score.output_at;
    TokenLogprobs& result = results.emplace_back();
    result.token = score.token >= 0 ? score.token : drawn[static_cast<std::size_t>(-1 - score.token)];
    result.logprob = std::bit_cast<float>(words[0]);
    for (std::int32_t i = 0; i < score.top; ++i)
      result.top.emplace_back(words[1 + 2 * i], std::bit_cast<float>(words[2 + 2 * i]));
  }
  return results;
}

}  // namespace nibble::llm
