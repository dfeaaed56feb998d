#include "src/ranks/balancer.hpp"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "src/llm/page_tables.hpp"

namespace nibble::ranks {

int Balancer::add(std::span<const std::int64_t> prompt) {
  constexpr std::size_t most_recent_pages = 1 << 16;
  constexpr auto page = static_cast<std::size_t>(llm::page_tokens);
  std::vector<std::uint64_t> starts;
  for (; prompt.size() >= page; prompt = prompt.subspan(page))
    starts.push_back(
        XXH3_64bits_withSeed(prompt.data(), prompt.first(page).size_bytes(), starts.empty() ? 0 : starts.back()));

  const auto least = std::ranges::min_element(loads_);
  auto rank = static_cast<int>(least - loads_.begin());
  for (const std::uint64_t start : starts) {
    const auto& known = recent_.contains(start) ? recent_ : older_;
    if (!known.contains(start)) break;
    if (loads_[known.at(start)] < std::min(*least + 2, most_)) rank = known.at(start);
  }
  if (recent_.size() > most_recent_pages) older_ = std::exchange(recent_, {});
  for (const std::uint64_t start : starts) recent_[start] = rank;
  ++loads_[rank];
  return rank;
}

}  // namespace nibble::ranks
