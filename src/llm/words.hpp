#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

namespace nibble::llm {

/// Appends items to the words that a step takes to the device, and returns where they start.
template <class Item>
std::int32_t append_words(std::vector<std::int32_t>& words, const std::vector<Item>& items) {
  static_assert(sizeof(Item) % sizeof(std::int32_t) == 0);
  const std::size_t start = words.size();
  const auto bytes = std::as_bytes(std::span(items));
  words.resize(start + bytes.size() / sizeof(std::int32_t));
  if (!items.empty()) std::memcpy(words.data() + start, bytes.data(), bytes.size());
  return static_cast<std::int32_t>(start);
}

}  // namespace nibble::llm
