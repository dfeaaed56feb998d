#include "graph/kv/kv_pool.hpp"

#include <algorithm>
#include <limits>

#include "base/arithmetic.hpp"

namespace nibble::graph {
namespace {

/// Growing copies every page, so it takes steps of at least this many, and of half of what there is.
constexpr std::int64_t least_growth = 16, least_growth_of_slots = 2;

std::size_t bytes_of(const KvLayout::Cache& cache, std::int64_t pages) {
  return static_cast<std::size_t>(pages * cache.format.page_bytes());
}

}  // namespace

KvPool::KvPool(KvLayout layout, ocl::Runtimes runtimes)
    : layout_(std::move(layout)), runtimes_(std::move(runtimes)), capacities_(layout_.state_group() + 1) {
  for (const auto& runtime : runtimes_)
    queues_.push_back(ocl::Queue::shared(runtime->device(), runtime->options().profiling));
  for (const auto& [variable, cache] : layout_.caches) buffers_[variable];
}

std::int64_t KvPool::most_pages(std::size_t group, bool urgent) const {
  std::int64_t most = std::numeric_limits<Page>::max();
  for (std::size_t part = 0; part < runtimes_.size(); ++part) most = std::min(most, most_pages_on(part, group, urgent));
  return most;
}

std::int64_t KvPool::most_pages_on(std::size_t part, std::size_t group, bool urgent) const {
  const ocl::Runtime& runtime = *runtimes_[part];
  const selector::DeviceCaps& device = runtime.caps();
  std::int64_t most = std::numeric_limits<Page>::max();
  std::int64_t page_bytes = 0;
  std::int64_t largest_page_bytes = 0;
  for (const auto& [variable, cache] : layout_.caches) {
    if (cache.group != group || cache.part != part) continue;
    page_bytes += cache.format.page_bytes();
    largest_page_bytes = std::max(largest_page_bytes, cache.format.page_bytes());
    most = std::min({most, device.max_allocation / cache.format.page_bytes(),
                     std::numeric_limits<Page>::max() / cache.format.heads});
  }
  if (page_bytes == 0) return most;
  const std::optional<std::int64_t>& tokens = runtime.options().kv_cache_tokens;
  if (tokens && group != layout_.state_group()) most = std::min(most, ceil_div(*tokens, selector::page_tokens));

  // Memory that the host shares is also everyone else's.
  const std::int64_t kept = urgent ? 0 : device.global_memory / (device.unified_memory && !tokens ? 4 : 10);
  // While a buffer is copied it is there twice.
  const std::int64_t spare =
      device.global_memory - kept - runtime.device().live_bytes() - capacities_[group] * largest_page_bytes;
  return std::min(most, capacities_[group] + std::max<std::int64_t>(spare, 0) / page_bytes);
}

std::int64_t KvPool::grow(std::size_t group, std::int64_t pages, bool urgent) {
  const auto held = lock();
  std::int64_t& capacity = capacities_[group];
  const std::int64_t least = group == layout_.state_group() ? least_growth_of_slots : least_growth;
  const std::int64_t ample = std::max(pages + least, capacity + capacity / 2);
  const std::int64_t target =
      std::max(std::min(ample, most_pages(group, false)), urgent && pages <= most_pages(group, true) ? pages : 0);
  if (target <= capacity) return capacity;
  try {
    for (const auto& [variable, cache] : layout_.caches) {
      ocl::Buffer& buffer = buffers_.at(variable);
      if (cache.group != group || buffer.size() >= bytes_of(cache, target)) continue;
      ocl::Buffer larger = runtimes_[cache.part]->allocate(bytes_of(cache, target));
      queues_[cache.part].copy(buffer, larger, bytes_of(cache, capacity));
      // Only now is the old buffer freed, which the next one's room depends on.
      if (capacity > 0) queues_[cache.part].finish();
      buffer = std::move(larger);
    }
  } catch (const OutOfMemory&) {
    return capacity;
  }
  return capacity = target;
}

void KvPool::copy(std::size_t group, Page from, Page to) {
  const auto held = lock();
  for (const auto& [variable, cache] : layout_.caches) {
    if (cache.group == group)
      queues_[cache.part].copy(buffer(variable), buffer(variable), bytes_of(cache, 1), bytes_of(cache, from),
                               bytes_of(cache, to));
  }
}

void KvPool::poison(std::size_t group, Page page) {
  const auto held = lock();
  for (const auto& [variable, cache] : layout_.caches) {
    if (cache.group == group)
      queues_[cache.part].fill(buffer(variable), 0xff, bytes_of(cache, 1), bytes_of(cache, page));
  }
}

HostPages KvPool::read(std::size_t variable, std::span<const Page> pages) {
  const auto held = lock();
  const KvLayout::Cache& cache = layout_.caches.at(variable);
  HostPages contents(cache.format, std::ssize(pages));
  std::byte* next = contents.bytes().data();
  for (const Page page : pages) {
    if (page != no_page) queues_[cache.part].read(buffer(variable), next, bytes_of(cache, 1), bytes_of(cache, page));
    next += bytes_of(cache, 1);
  }
  queues_[cache.part].finish();
  return contents;
}

void KvPool::write(std::size_t variable, std::span<const Page> pages, const HostPages& contents) {
  const auto held = lock();
  const KvLayout::Cache& cache = layout_.caches.at(variable);
  const std::byte* next = contents.bytes().data();
  for (const Page page : pages) {
    queues_[cache.part].write(buffer(variable), next, bytes_of(cache, 1), bytes_of(cache, page));
    next += bytes_of(cache, 1);
  }
  queues_[cache.part].finish();
}

std::int64_t KvPool::byte_size() const {
  const auto held = lock();
  std::size_t bytes = 0;
  for (const auto& [variable, buffer] : buffers_) bytes += buffer.size();
  return static_cast<std::int64_t>(bytes);
}

}  // namespace nibble::graph
