#include "kernel_selector/stream_k.hpp"

#include <algorithm>
#include <limits>

#include "base/arithmetic.hpp"

namespace nibble::selector {

std::int64_t StreamK::waves() const { return groups == 0 ? 0 : ceil_div(tiles - shared_tiles, groups); }

std::int64_t StreamK::longest_share() const { return ceil_div(shared_tiles * chunks, sharers) + waves() * chunks; }

std::int64_t StreamK::most_segments() const {
  return shared_tiles == 0 ? 1 : ceil_div(sharers, shared_tiles) + (runs_cross_tiles() ? 1 : 0);
}

StreamK share_tiles(std::int64_t tiles, std::int64_t chunks, std::int64_t slots, std::int64_t splits) {
  const std::int64_t rest = tiles % slots;
  const std::int64_t most = rest == 0 ? 0 : splits == even_runs ? slots : rest * std::min(splits, slots / rest);
  const std::int64_t sharers = std::min(most, rest * chunks);
  // The kernel multiplies these in 32 bits.
  if (sharers <= rest || rest * chunks * sharers > std::numeric_limits<std::int32_t>::max())
    return {tiles, chunks, std::min(tiles, slots)};
  return {tiles, chunks, tiles > slots ? slots : sharers, rest, sharers};
}

void add_stream_k(Plan& plan, Launch& launch, const StreamK& shares, std::int64_t tile_bytes) {
  launch.groups = {shares.groups, 1, 1};
  const Arg partials =
      shares.shared_tiles > 0 ? plan.add_scratch((shares.sharers + shares.shared_tiles - 1) * tile_bytes) : Arg::none();
  launch.args.insert(launch.args.end(), {partials, Arg::counters(), Arg::int32(shares.tiles),
                                         Arg::int32(shares.shared_tiles), Arg::int32(shares.sharers)});
}

}  // namespace nibble::selector
