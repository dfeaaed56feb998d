#include "graph/exec/choices.hpp"

#include <algorithm>
#include <cstring>

namespace nibble::graph {

void append_to_key(std::vector<std::int64_t>& key, const Shape& shape, const Tensor& value) {
  key.push_back(std::ssize(shape));
  key.insert(key.end(), shape.begin(), shape.end());
  if (!value || value.get_size() == 0) return;
  const std::size_t at = key.size();
  key.resize(at + (value.get_byte_size() + 7) / 8);
  std::memcpy(key.data() + at, value.data(), value.get_byte_size());
}

std::shared_ptr<Choice> Choices::get(const Node& node, Operands in, const Shape& out) {
  constexpr std::size_t most_kept = 4;
  std::vector<std::int64_t> key;
  for (const Operand& operand : in) append_to_key(key, operand.shape, operand.value);
  auto& recent = recent_[node.index];
  auto found = std::ranges::find_if(recent, [&](const auto& entry) { return entry.first == key; });
  if (found == recent.end()) {
    auto choice = std::make_shared<Choice>(Choice{program_.select(node, in, out), {}});
    try {
      choice->plan = choice->selection.plan();
    } catch (const Error&) {
      rethrow_for(node);
    }
    if (recent.size() == most_kept) recent.pop_back();
    found = recent.emplace(recent.end(), std::move(key), std::move(choice));
  }
  std::rotate(recent.begin(), found, found + 1);
  return recent.front().second;
}

}  // namespace nibble::graph
