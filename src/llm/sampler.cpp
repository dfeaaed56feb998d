#include "src/llm/sampler.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernel_selector/selection.hpp"

namespace nibble::llm {

std::string_view Sampler::kernel_for(const selector::Draw& draw) const {
  const ocl::Runtime& runtime = stream_.runtime();
  return selector::select(selector::Sample{{draw}}, {runtime.caps(), runtime.options().force_kernel}).winner().kernel;
}

std::shared_ptr<const std::int32_t> Sampler::remember(std::span<const std::int64_t> tokens) {
  const auto row_bytes = static_cast<std::size_t>(vocabulary_);
  const auto index = static_cast<std::size_t>(
      std::ranges::find_if(seen_slots_, [](const auto& slot) { return slot.expired(); }) - seen_slots_.begin());
  if (index == seen_slots_.size()) {
    const std::size_t count = std::max<std::size_t>(2 * index, 1);
    const ocl::Buffer larger = stream_.runtime().allocate(count * row_bytes);
    stream_.queue().copy(seen_, larger, index * row_bytes);
    seen_ = larger;
    seen_slots_.resize(count);
  }
  const Tensor row(DataType::u8, {vocabulary_});
  for (const std::int64_t token : tokens) row.data<std::uint8_t>()[token] = 1;
  stream_.upload(row, seen_, index * row_bytes);
  auto slot = std::make_shared<const std::int32_t>(static_cast<std::int32_t>(index));
  seen_slots_[index] = slot;
  return slot;
}

void Sampler::append(Draws& draws, std::vector<std::int32_t>& words) {
  for (auto& [kernel, sample] : draws) {
    const auto bytes = std::as_bytes(std::span(sample.draws));
    sample.draws_at = std::ssize(words);
    words.resize(words.size() + bytes.size() / sizeof(std::int32_t));
    std::memcpy(words.data() + sample.draws_at, bytes.data(), bytes.size());
  }
}

void Sampler::enqueue(const Draws& draws, const ocl::Buffer& logits, const ocl::Buffer& words,
                      const ocl::Buffer& drawn) {
  const ocl::Runtime& runtime = stream_.runtime();
  for (const auto& [kernel, sample] : draws) {
    if (const std::size_t bytes = std::bit_ceil(sample.draws.size()) * selector::sample_state_bytes;
        states_.size() < bytes) {
      runtime.reserve(states_, bytes);
      stream_.queue().fill(states_, 0);
    }
    const selector::Plan plan = selector::select(sample, {runtime.caps(), {std::string(kernel)}}).plan();
    if (built_.insert({kernel, plan.items.size()}).second) runtime.build(std::array{&plan});
    stream_.run(plan, {{&logits, &seen_, &states_, &words}, {&drawn}});
  }
}

}  // namespace nibble::llm
