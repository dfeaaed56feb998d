#pragma once

#include <cstdint>

#include "kernel_selector/plan.hpp"

namespace nibble::selector {

/// How work-groups share the tiles of a product. cl_kernels/include/stream_k.h defines the terms.
struct StreamK {
  std::int64_t tiles = 0;
  std::int64_t chunks = 0;
  std::int64_t groups = 0;
  std::int64_t shared_tiles = 0;
  std::int64_t sharers = 1;

  /// The most whole tiles that one work-group takes.
  std::int64_t waves() const;
  /// The chunks that the busiest work-group multiplies.
  std::int64_t longest_share() const;
  /// The most segments of one tile; 1 if none is shared.
  std::int64_t most_segments() const;
  /// Whether a run can end one tile and begin the next.
  bool runs_cross_tiles() const { return shared_tiles > 0 && sharers % shared_tiles != 0; }
};

/// The `splits` that cuts the shared tiles into one run for each slot, wherever the cuts fall.
inline constexpr std::int64_t even_runs = 0;

/// At most `slots` work-groups run at once. The tiles that do not fill a last wave of them are cut into `splits`
/// segments each, or as many as there are slots and chunks for.
StreamK share_tiles(std::int64_t tiles, std::int64_t chunks, std::int64_t slots, std::int64_t splits);

/// Sets the launch's work-groups, and appends STREAM_K_ARGUMENTS. `tile_bytes` is the size of a tile's sums.
void add_stream_k(Plan& plan, Launch& launch, const StreamK& shares, std::int64_t tile_bytes);

}  // namespace nibble::selector
