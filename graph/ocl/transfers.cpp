#include "graph/ocl/transfers.hpp"

#include <algorithm>
#include <list>
#include <map>
#include <mutex>

namespace nibble::ocl {
namespace {

struct Transfer {
  const Device* device;
  const Queue::Handle* queue;
  Direction direction;
  /// Empty while it is being enqueued.
  Event event = {};
};

struct Ledger {
  std::mutex mutex;
  std::list<Transfer> transfers;
  /// The end of each range, by its start.
  std::map<std::uintptr_t, std::uintptr_t> mapped;
};

/// Never destroyed, since the driver may be gone by then.
Ledger& ledger() {
  static auto* const only = new Ledger;
  return *only;
}

bool has_ended(const Transfer& transfer) { return transfer.event && transfer.event.done(); }

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

}  // namespace

void track_transfer(const Queue& queue, Direction direction, const std::function<Event()>& enqueue) {
  std::list<Transfer>& transfers = ledger().transfers;
  std::unique_lock lock(ledger().mutex);
  transfers.remove_if(has_ended);
  // A driver may do much of a transfer from pageable memory inside the call.
  const auto entry = transfers.insert(transfers.end(), {&queue.device(), &queue.handle(), direction});
  lock.unlock();
  try {
    Event event = enqueue();
    lock.lock();
    entry->event = std::move(event);
  } catch (...) {
    lock.lock();
    transfers.erase(entry);
    throw;
  }
}

bool copy_would_stall(const Queue& queue, Direction direction) {
  const std::scoped_lock lock(ledger().mutex);
  std::list<Transfer>& transfers = ledger().transfers;
  for (auto transfer = transfers.begin(); transfer != transfers.end();) {
    // A kernel waits for its own queue's transfers too.
    if (transfer->device != &queue.device() || transfer->direction != direction || transfer->queue == &queue.handle()) {
      ++transfer;
    } else if (has_ended(*transfer)) {
      transfer = transfers.erase(transfer);
    } else {
      return true;
    }
  }
  return false;
}

void note_mapped(const void* start, std::size_t bytes) {
  const std::scoped_lock lock(ledger().mutex);
  ledger().mapped[address(start)] = address(start) + bytes;
}

void note_unmapped(const void* start) {
  const std::scoped_lock lock(ledger().mutex);
  ledger().mapped.erase(address(start));
}

bool is_pinned(const void* pointer) {
  const std::scoped_lock lock(ledger().mutex);
  const auto after = ledger().mapped.upper_bound(address(pointer));
  return after != ledger().mapped.begin() && address(pointer) < std::prev(after)->second;
}

CopyRoute route_small_copy(Direction direction, std::size_t bytes, bool pinned, const selector::DeviceCaps& device,
                           const std::function<bool()>& would_stall) {
  // NVIDIA's driver sends small uploads along with the commands, past the copy engine, and it is slow to report the end
  // of a download into pageable memory. The limits are estimates: docs/architecture.md has what was measured.
  const std::size_t most_inline_bytes = pinned ? (48 << 10) - 1 : 64 << 10;
  const bool nvidia = device.ptx > 0;
  if (nvidia && direction == Direction::upload && bytes <= most_inline_bytes) return CopyRoute::ordinary;
  if (would_stall()) return CopyRoute::kernel;
  return nvidia && !pinned && direction == Direction::download ? CopyRoute::staged : CopyRoute::ordinary;
}

}  // namespace nibble::ocl
