#include "src/llm/paged_cache.hpp"

#include "base/arithmetic.hpp"

namespace nibble::llm {

PagedCache::PagedCache(const graph::Program& program)
    : pool(program.kv().caches.empty() ? nullptr : std::make_shared<graph::KvPool>(program.kv(), program.runtimes())),
      tables(*this, program.kv().windows, program.options().kv_cache_tokens.has_value(),
             program.kv().state_bytes() > 0),
      bound_(program.options().kv_cache_tokens),
      poisons_(program.options().buffer_reuse == BufferReuse::poison) {}

std::int64_t PagedCache::grow(std::size_t group, std::int64_t pages, bool urgent) {
  return pool->grow(group, pages, urgent);
}

void PagedCache::hand_over(std::size_t group, Page page) {
  if (poisons_) pool->poison(group, page);
}

std::optional<std::int64_t> PagedCache::longest_sequence() const {
  if (!pool || !bound_) return std::nullopt;
  const std::int64_t room = round_up(*bound_, page_tokens);
  // A window seldom starts with a page, so it takes one more.
  const auto slides = [&](std::int64_t window) { return window > 0 && window + page_tokens <= room; };
  return std::ranges::all_of(pool->layout().windows, slides) ? std::nullopt : std::optional(room);
}

OutOfMemory PagedCache::shortage(std::int64_t tokens) const {
  const PageTables::Counts pages = tables.counts();
  return OutOfMemory(fmt::format(
      "the KV cache has no room for a sequence of {} tokens: {} of its {} pages of {} tokens are in use, and {}",
      tokens, pages.used, pages.used + pages.cached + pages.free, page_tokens,
      bound_ ? fmt::format("it is bounded to {} tokens (--kv-cache-tokens)", *bound_)
             : "the device has no memory for more. --kv-cache-type u8 needs half as much"));
}

}  // namespace nibble::llm
