#pragma once

#include <functional>

#include "graph/ocl/queue.hpp"

/// What this process knows of the copy engines: the transfers that hold them, and the host memory that is pinned.
namespace nibble::ocl {

enum class Direction : std::uint8_t { upload, download };

/// A shorter transfer is over before a kernel has got past it.
inline constexpr std::size_t large_transfer_bytes = 4 << 20;

/// Counts a large transfer as running from before `enqueue` until the event that it returns is done.
void track_transfer(const Queue& queue, Direction direction, const std::function<Event()>& enqueue);

/// Whether a copy in `queue` would wait for another queue's large transfer. Each direction has its own engine.
bool copy_would_stall(const Queue& queue, Direction direction);

/// Mapped buffers are the pinned memory.
void note_mapped(const void* start, std::size_t bytes);
void note_unmapped(const void* start);
bool is_pinned(const void* pointer);

enum class CopyRoute : std::uint8_t {
  ordinary,
  /// By the copy engine, through pinned memory of our own.
  staged,
  kernel,
};

/// The quickest way for a small copy, for SmallCopies::automatic. `would_stall` calls the driver, so it is asked only
/// if it matters.
CopyRoute route_small_copy(Direction direction, std::size_t bytes, bool pinned, const selector::DeviceCaps& device,
                           const std::function<bool()>& would_stall);

}  // namespace nibble::ocl
