#pragma once

#include <list>
#include <mutex>
#include <optional>

#include "kernel_selector/attention/kv_format.hpp"
#include "src/llm/prefix_tree.hpp"

namespace nibble::llm {

using graph::Page;
using selector::page_tokens;

/// The memory behind the pages. Its work takes effect in the order of the calls, and of the steps between them.
class PageStore {
 public:
  virtual ~PageStore() = default;
  /// As graph::KvPool's.
  virtual std::int64_t grow(std::size_t group, std::int64_t pages, bool urgent) = 0;
  virtual void copy(std::size_t group, Page from, Page to) = 0;
  /// The page has a new owner, who must not depend on what it holds.
  virtual void hand_over(std::size_t group, Page page) = 0;
};

class PageTables;

/// One sequence's pages. They are released when it goes.
class PageTable {
 public:
  explicit PageTable(PageTables& owner);
  ~PageTable();
  PageTable(const PageTable&) = delete;
  PageTable& operator=(const PageTable&) = delete;

  /// The tokens that it holds, counting those of steps that are queued. Raise it once room is reserved.
  std::int64_t length = 0;

  /// Its recurrent states, if the model has any. Each is written once, by the step that computes its last token.
  graph::States states;
  void drop_earlier_states() { states.erase(states.begin(), states.lower_bound(length)); }

  /// For each page group.
  const std::vector<std::vector<Page>>& pages() const { return pages_; }

 private:
  friend class PageTables;

  PageTables& owner_;
  std::vector<std::vector<Page>> pages_;
  /// Up to here it has pages that nothing shares. Most steps stay below that, and need no lock.
  std::int64_t writable_ = 0;
  /// The first `found_` pages came from the prefix tree, and the first `offered_` are in it, the last at `cursor_`.
  std::int64_t found_ = 0, offered_ = 0;
  std::shared_ptr<PrefixNode> cursor_;
};

/// Keeps account of one model's pages: which are free, which tables share one, and which are cached for later prompts.
/// It touches no device. Any thread may call it, but a table belongs to one at a time.
///
/// A page that is shared or cached never changes: a table that is to write into one gets a copy first. A cached page
/// that no table uses is evicted when room is needed, the least recently used first.
class PageTables {
 public:
  /// `windows` has each page group's sliding window, or 0. The store grows before any cached page is evicted if it is
  /// `bounded`, and otherwise only while the cached pages are few beside those that were ever in use at once.
  /// With `has_states`, its page group after those has the slots.
  PageTables(PageStore& store, const std::vector<std::int64_t>& windows, bool bounded, bool has_states = false);

  /// Lets `table` be written up to `end`. Groups without a window get pages up to `horizon`, so that a long prompt is
  /// sure of them. If there is no room it changes nothing.
  bool reserve(PageTable& table, std::int64_t end, std::int64_t horizon, bool urgent);
  /// Lets all of one group's pages be written.
  bool make_private(PageTable& table, std::size_t group);
  std::shared_ptr<PageTable> fork(PageTable& table);
  void trim(PageTable& table, std::int64_t length);
  /// Releases the pages that no query from `position` on can see.
  void slide(PageTable& table, std::int64_t position);
  /// Whether the pages that a query at `position` sees are still there.
  bool reaches(const PageTable& table, std::int64_t position) const;

  bool has_states() const { return has_states_; }
  /// Gives the table a new slot for its state after `position` tokens, unless there is no room. Without states it does
  /// nothing, and succeeds.
  bool add_state(PageTable& table, std::int64_t position, bool urgent);
  /// The most tokens up to `position` after which the table's text can go on. A state cannot take tokens back.
  std::int64_t last_state(const PageTable& table, std::int64_t position) const;

  /// A table with the longest start of `text` that is cached. Only texts of one `regime` share pages.
  std::shared_ptr<PageTable> find(std::int64_t regime, Tokens text);
  /// Caches the whole pages of a table from `find`, and if this is the `last` call also a started one. `text` is what
  /// has been computed, so far without a failure.
  void offer(PageTable& table, Tokens text, bool last);
  /// Takes the pages that the table has offered out of the cache.
  void withdraw(PageTable& table);

  struct Counts {
    std::int64_t used = 0, cached = 0, free = 0, used_slots = 0;
  };
  Counts counts() const;

 private:
  friend class PageTable;

  struct Entry {
    /// The tables that hold it.
    std::int64_t users = 0;
    /// Set while it is cached.
    std::shared_ptr<PrefixNode> node = {};
    std::list<Page>::iterator in_idle = {};
  };
  struct Group {
    std::int64_t window;
    std::vector<Entry> entries = {};
    std::vector<Page> free = {};
    /// The cached pages without users, the least recently used first.
    std::list<Page> idle = {};
    std::int64_t most_used = 0;

    Entry& entry(Page page) { return entries[static_cast<std::size_t>(page)]; }
    std::int64_t used() const { return std::ssize(entries) - std::ssize(free) - std::ssize(idle); }
    bool is_shared(Page page) { return entry(page).users > 1 || entry(page).node; }
    /// The first page that a query at `position` sees.
    std::int64_t first_seen(std::int64_t position) const;
  };

  bool make_room(std::size_t group, std::int64_t count, bool urgent);
  Page take(std::size_t group);
  Page hold(std::size_t group, Page page);
  void release(std::size_t group, Page page);
  void uncache(std::size_t group, Page page);
  void copy_on_write(std::size_t group, Page& page);

  mutable std::recursive_mutex mutex_;
  PageStore& store_;
  bool bounded_, has_states_;
  std::int64_t slots_ = 0;
  std::vector<Page> free_slots_;
  /// Its children stand for the regimes.
  std::shared_ptr<PrefixNode> root_ = std::make_shared<PrefixNode>();
  std::vector<Group> groups_;
};

}  // namespace nibble::llm
