#include "graph/exec/buffer_pool.hpp"

#include "base/arithmetic.hpp"

namespace nibble::graph {

ocl::Buffer BufferPool::take(std::size_t bytes) {
  constexpr std::size_t smallest = 4096;
  const auto found = free_.lower_bound(bytes);
  if (found != free_.end() && found->first <= std::max(smallest, 2 * bytes))
    return free_.extract(found).mapped().buffer;

  // Sizes come in eight steps a doubling, so a tensor that grows finds its buffer again.
  const auto wanted = static_cast<std::int64_t>(std::max(bytes, smallest));
  try {
    return runtime_.allocate(static_cast<std::size_t>(round_up(wanted, power_of_two_below(wanted) / 8)));
  } catch (const OutOfMemory&) {
    clear();
    shed_();
    return runtime_.allocate(bytes);
  }
}

void BufferPool::give_back(ocl::Buffer buffer) {
  const std::size_t size = buffer.size();
  free_.emplace(size, Entry{std::move(buffer), round_});
}

void BufferPool::end_round() {
  constexpr std::int64_t rounds_kept = 2;
  ++round_;
  std::erase_if(free_, [&](const auto& entry) {
    return entry.second.round < round_ - rounds_kept && entry.second.buffer.handle.use_count() == 1;
  });
}

}  // namespace nibble::graph
