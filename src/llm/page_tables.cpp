#include "src/llm/page_tables.hpp"

#include <ranges>
#include <utility>

#include "base/arithmetic.hpp"

namespace nibble::llm {
namespace {

using graph::no_page;

/// Without a bound, the cached pages may be twice the most that were in use at once, or else hold this many tokens.
constexpr std::int64_t least_cached_tokens = 65536;

std::int64_t pages_for(std::int64_t tokens) { return ceil_div(tokens, page_tokens); }

template <class List>
auto& at(List& list, std::int64_t index) {
  return list[static_cast<std::size_t>(index)];
}

Tokens page_of(Tokens text, std::int64_t index) {
  const std::int64_t first = index * page_tokens;
  return {text.begin() + first, text.begin() + std::min(first + page_tokens, std::ssize(text))};
}

}  // namespace

PageTable::PageTable(PageTables& owner) : owner_(owner), pages_(owner.groups_.size()) {}

PageTable::~PageTable() {
  const std::scoped_lock lock(owner_.mutex_);
  owner_.trim(*this, 0);
  cursor_.reset();
}

std::int64_t PageTables::Group::first_seen(std::int64_t position) const {
  // The page before `position` stays in any case, since it may be the one that is written next.
  return window == 0 ? 0 : std::max<std::int64_t>(position - std::max<std::int64_t>(window - 1, 1), 0) / page_tokens;
}

PageTables::PageTables(PageStore& store, const std::vector<std::int64_t>& windows, bool bounded, bool has_states)
    : store_(store), bounded_(bounded), has_states_(has_states) {
  for (const std::int64_t window : windows) groups_.push_back({window});
}

bool PageTables::make_room(std::size_t index, std::int64_t count, bool urgent) {
  Group& group = groups_[index];
  const auto grow = [&](std::int64_t missing, bool urgently) {
    if (missing <= 0) return;
    const std::int64_t before = std::ssize(group.entries);
    const std::int64_t after = store_.grow(index, before + missing, urgently);
    group.entries.resize(static_cast<std::size_t>(after));
    for (std::int64_t page = after - 1; page >= before; --page) group.free.push_back(static_cast<Page>(page));
  };
  const std::int64_t idle = std::ssize(group.idle);
  const std::int64_t kept = bounded_ ? idle : std::max(pages_for(least_cached_tokens), 2 * group.most_used);
  grow(count - std::ssize(group.free) - std::max<std::int64_t>(idle - kept, 0), false);
  if (urgent) grow(count - std::ssize(group.free) - idle, true);
  return count <= std::ssize(group.free) + idle;
}

Page PageTables::take(std::size_t index) {
  Group& group = groups_[index];
  if (group.free.empty()) uncache(index, group.idle.front());
  const Page page = group.free.back();
  group.free.pop_back();
  group.entry(page).users = 1;
  group.most_used = std::max(group.most_used, group.used());
  store_.hand_over(index, page);
  return page;
}

Page PageTables::hold(std::size_t group, Page page) {
  if (page == no_page) return page;
  Entry& entry = groups_[group].entry(page);
  if (entry.users++ == 0) groups_[group].idle.erase(entry.in_idle);
  return page;
}

void PageTables::release(std::size_t index, Page page) {
  Group& group = groups_[index];
  if (page == no_page || --group.entry(page).users > 0) return;
  if (group.entry(page).node) {
    group.entry(page).in_idle = group.idle.insert(group.idle.end(), page);
  } else {
    group.free.push_back(page);
  }
}

void PageTables::uncache(std::size_t index, Page page) {
  Group& group = groups_[index];
  if (page == no_page || !group.entry(page).node) return;
  Entry& entry = group.entry(page);
  std::exchange(entry.node, nullptr)->pages[index] = no_page;
  if (entry.users > 0) return;
  group.idle.erase(entry.in_idle);
  group.free.push_back(page);
}

void PageTables::copy_on_write(std::size_t group, Page& page) {
  const Page copy = take(group);
  store_.copy(group, page, copy);
  release(group, std::exchange(page, copy));
}

bool PageTables::reserve(PageTable& table, std::int64_t end, std::int64_t horizon, bool urgent) {
  if (std::max(end, horizon) <= table.writable_) return true;
  const std::scoped_lock lock(mutex_);
  const std::int64_t tail = table.length / page_tokens;
  const auto wanted = [&](std::size_t g) { return pages_for(groups_[g].window > 0 ? end : std::max(end, horizon)); };
  const auto must_copy = [&](std::size_t g) {
    return tail < std::ssize(table.pages_[g]) && groups_[g].is_shared(at(table.pages_[g], tail));
  };
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    const std::int64_t added = std::max<std::int64_t>(wanted(g) - std::ssize(table.pages_[g]), 0);
    if (make_room(g, added + (must_copy(g) ? 1 : 0), urgent)) continue;
    // With no room for a copy, a page that only the cache shares is taken from the cache.
    if (!must_copy(g) || groups_[g].entry(at(table.pages_[g], tail)).users > 1 || !make_room(g, added, urgent))
      return false;
    uncache(g, at(table.pages_[g], tail));
  }
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    if (must_copy(g)) copy_on_write(g, at(table.pages_[g], tail));
    while (std::ssize(table.pages_[g]) < wanted(g)) table.pages_[g].push_back(take(g));
  }
  table.writable_ = round_up(end, page_tokens);
  return true;
}

bool PageTables::make_private(PageTable& table, std::size_t group) {
  const std::scoped_lock lock(mutex_);
  for (Page& page : table.pages_[group]) {
    if (page != no_page && !groups_[group].is_shared(page)) continue;
    if (!make_room(group, 1, true)) return false;
    page == no_page ? void(page = take(group)) : copy_on_write(group, page);
  }
  return true;
}

std::shared_ptr<PageTable> PageTables::fork(PageTable& table) {
  const std::scoped_lock lock(mutex_);
  table.writable_ = 0;
  auto copy = std::make_shared<PageTable>(*this);
  copy->length = table.length;
  copy->states = {table.states.begin(), table.states.upper_bound(table.length)};
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    for (const Page page : table.pages_[g] | std::views::take(pages_for(table.length)))
      copy->pages_[g].push_back(hold(g, page));
  }
  return copy;
}

void PageTables::trim(PageTable& table, std::int64_t length) {
  const std::scoped_lock lock(mutex_);
  // The last pages go first, and so are evicted first: they are of no use without those before them.
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    for (auto& pages = table.pages_[g]; std::ssize(pages) > pages_for(length); pages.pop_back())
      release(g, pages.back());
  }
  table.states.erase(table.states.upper_bound(length), table.states.end());
  table.length = length;
  table.writable_ = 0;
}

void PageTables::slide(PageTable& table, std::int64_t position) {
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    for (std::int64_t i = groups_[g].first_seen(position) - 1; i >= 0 && at(table.pages_[g], i) != no_page; --i) {
      const std::scoped_lock lock(mutex_);
      release(g, std::exchange(at(table.pages_[g], i), no_page));
    }
  }
}

bool PageTables::reaches(const PageTable& table, std::int64_t position) const {
  for (std::size_t g = 0; g < groups_.size() && position > 0; ++g) {
    if (at(table.pages_[g], groups_[g].first_seen(position)) == no_page) return false;
  }
  return true;
}

bool PageTables::add_state(PageTable& table, std::int64_t position, bool urgent) {
  if (!has_states_) return true;
  const std::scoped_lock lock(mutex_);
  table.states.erase(position);
  if (free_slots_.empty()) {
    const std::int64_t before = std::exchange(slots_, store_.grow(groups_.size(), slots_ + 1, urgent));
    // So that giving a slot back cannot fail.
    free_slots_.reserve(static_cast<std::size_t>(slots_));
    for (std::int64_t slot = slots_ - 1; slot >= before; --slot) free_slots_.push_back(static_cast<Page>(slot));
  }
  if (free_slots_.empty()) return false;
  auto slot = std::make_unique<const Page>(free_slots_.back());
  store_.hand_over(groups_.size(), *slot);
  free_slots_.pop_back();
  table.states.emplace(position, std::shared_ptr<const Page>(slot.release(), [this](const Page* own) {
                         const std::scoped_lock held(mutex_);
                         free_slots_.push_back(*std::unique_ptr<const Page>(own));
                       }));
  return true;
}

std::int64_t PageTables::last_state(const PageTable& table, std::int64_t position) const {
  if (!has_states_) return position;
  const auto after = table.states.upper_bound(position);
  return after == table.states.begin() ? 0 : std::prev(after)->first;
}

std::shared_ptr<PageTable> PageTables::find(std::int64_t regime, Tokens text) {
  const std::scoped_lock lock(mutex_);
  auto table = std::make_shared<PageTable>(*this);
  table->cursor_ = root_->child({&regime, 1}, groups_.size());
  std::vector<PrefixNode*> path;
  // For each group, where the latest run of pages that are all there starts.
  std::vector<std::int64_t> run_starts(groups_.size());
  for (std::int64_t matched = 0; matched == page_tokens * std::ssize(path);) {
    const PrefixNode& last = path.empty() ? *table->cursor_ : *path.back();
    const PrefixNode::Match match = last.closest_child(page_of(text, std::ssize(path)));
    if (match.node == nullptr) break;
    path.push_back(match.node);
    matched += match.tokens;
    bool usable = true;
    for (std::size_t g = 0; g < groups_.size(); ++g) {
      if (match.node->pages[g] == no_page) run_starts[g] = std::ssize(path);
      usable = usable && run_starts[g] <= groups_[g].first_seen(matched);
    }
    if (usable) table->length = matched;
  }
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    for (std::int64_t i = 0; i < pages_for(table->length); ++i)
      table->pages_[g].push_back(i < groups_[g].first_seen(table->length) ? no_page : hold(g, at(path, i)->pages[g]));
  }
  table->found_ = table->offered_ = table->length / page_tokens;
  if (table->found_ > 0) table->cursor_ = at(path, table->found_ - 1)->shared_from_this();
  return table;
}

void PageTables::offer(PageTable& table, Tokens text, bool last) {
  const std::int64_t count = last ? pages_for(std::ssize(text)) : std::ssize(text) / page_tokens;
  if (count <= table.offered_) return;
  const std::scoped_lock lock(mutex_);
  table.writable_ = 0;
  for (; table.offered_ < count; ++table.offered_) {
    table.cursor_ = table.cursor_->child(page_of(text, table.offered_), groups_.size());
    for (std::size_t g = 0; g < groups_.size(); ++g) {
      Page& own = at(table.pages_[g], table.offered_);
      Page& cached = table.cursor_->pages[g];
      if (cached != no_page) {
        // Another sequence has computed the same.
        release(g, std::exchange(own, hold(g, cached)));
      } else if (!groups_[g].entry(own).node) {
        cached = own;
        groups_[g].entry(own).node = table.cursor_;
      }
    }
  }
}

void PageTables::withdraw(PageTable& table) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    for (std::int64_t i = table.found_; i < table.offered_; ++i) uncache(g, at(table.pages_[g], i));
  }
}

PageTables::Counts PageTables::counts() const {
  const std::scoped_lock lock(mutex_);
  Counts counts{.used_slots = slots_ - std::ssize(free_slots_)};
  for (const Group& group : groups_)
    counts.used += group.used(), counts.cached += std::ssize(group.idle), counts.free += std::ssize(group.free);
  return counts;
}

}  // namespace nibble::llm
