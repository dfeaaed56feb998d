// Stream-K: shares out the tiles of a matrix product so that the last wave leaves no compute unit idle.
//
// A tile is a sum over CHUNKS chunks of K. The chunks of the first `shared_tiles` tiles, end to end, are cut into equal
// runs for the first `sharers` work-groups; split-K is the case in which each tile has the same number of them. All
// work-groups then take turns at the other tiles, whole. kernel_selector/stream_k.hpp has the host's side.
//
// Constants: CHUNKS, and SUM_VECTORS (the float4 of sums that a lane holds).
#pragma once
#include "arrivals.h"
#include "mma.h"

#define STREAM_K_ARGUMENTS global float *partials, global uint *counters, int tiles, int shared_tiles, int sharers

typedef struct {
  uint tiles, shared_tiles, sharers;
} StreamK;

// The chunks from `begin` up to `end` of one tile.
typedef struct {
  uint tile, begin, end;
} Segment;

// What is left of a work-group's share: a run of chunks, then whole tiles.
typedef struct {
  uint chunk, end, whole_tile;
} Share;

INLINE uint run_start(StreamK plan, uint group) {
  return min(group, plan.sharers) * (plan.shared_tiles * CHUNKS) / plan.sharers;
}

INLINE uint run_holding(StreamK plan, uint chunk) {
  return ((chunk + 1) * plan.sharers - 1) / (plan.shared_tiles * CHUNKS);
}

INLINE Share own_share(StreamK plan) {
  const uint group = get_group_id(0);
  const Share share = {run_start(plan, group), run_start(plan, group + 1), plan.shared_tiles + group};
  return share;
}

INLINE bool take_segment(StreamK plan, Share* share, Segment* segment) {
  const bool shared = share->chunk < share->end;
  segment->tile = shared ? share->chunk / CHUNKS : share->whole_tile;
  segment->begin = shared ? share->chunk % CHUNKS : 0;
  segment->end = shared ? min((uint)CHUNKS, segment->begin + share->end - share->chunk) : CHUNKS;
  share->chunk += shared ? segment->end - segment->begin : 0;
  share->whole_tile += shared ? 0 : get_num_groups(0);
  return segment->tile < plan.tiles;
}

// Tiles that run at the same time lie in a band of this many tiles of rows, so that both operands come from the L2
// cache.
#define BAND 8u

// A tile's place among the tiles of rows (x) and of outputs (y).
INLINE uint2 locate_tile(uint tile, uint row_tiles, uint column_tiles) {
  if (row_tiles == 1) return (uint2)(0, tile);
  const uint first = tile / (BAND * column_tiles) * BAND, within = tile % (BAND * column_tiles);
  const uint height = min(BAND, row_tiles - first);
  return (uint2)(first + within % height, within / height);
}

// Enough loads are in flight that a tile of few sums and many segments does not wait for each in turn.
#define SEGMENTS_AT_ONCE (SUM_VECTORS == 1 ? 10 : SUM_VECTORS <= 8 ? (GROUP_SIZE <= 640 ? 18 : 12) / SUM_VECTORS : 1)

INLINE bool is_whole(Segment segment) { return segment.end - segment.begin == CHUNKS; }

// Where the segments of one tile meet. Their sums lie side by side in `partials`, from `first` to `last`.
typedef struct {
  global float* partials;
  uint own, first, last;
  // One for each warp.
  global uint* counters;
} Meeting;

// No two segments have the same sum of work-group and tile.
INLINE Meeting meeting_of(StreamK plan, uint tile, global float* partials, global uint* counters) {
  const uint first = run_holding(plan, tile * CHUNKS), last = run_holding(plan, (tile + 1) * CHUNKS - 1);
  const Meeting meeting = {partials, (uint)get_group_id(0) + tile, first + tile, last + tile,
                           counters + first * SUBGROUPS};
  return meeting;
}

INLINE global float* partial_sums(Meeting meeting, uint segment) {
  return meeting.partials + ((size_t)segment * SUBGROUPS + subgroup_index()) * (128 * SUM_VECTORS) +
         4 * subgroup_lane();
}

// Leaves a warp's sums of a segment that is not whole. True in the last to do so of the warps that hold this part of
// the tile, which then calls add_segments: so none waits.
INLINE bool leave_segment(Meeting meeting, const float4* sums) {
  global float* own = partial_sums(meeting, meeting.own);
  UNROLL
  for (int i = 0; i < SUM_VECTORS; ++i) publish4((global uint*)own + 128 * i, as_uint4(sums[i]));
  const uint others = meeting.last - meeting.first;
  uint is_last = 0;
  subgroup_barrier();
  if (subgroup_lane() == 0) is_last = count_arrival(meeting.counters + subgroup_index(), others) == others;
  subgroup_barrier();
  return warp_largest_uint(is_last);
}

// Adds in the order of K, so the order of arrival does not reach the result.
INLINE void add_segments(Meeting meeting, float4* sums) {
  UNROLL
  for (int i = 0; i < SUM_VECTORS; ++i) sums[i] = 0.0f;
  KEEP_LOOP
  for (uint segment = meeting.first; segment <= meeting.last; segment += SEGMENTS_AT_ONCE) {
    UNROLL
    for (int j = 0; j < SEGMENTS_AT_ONCE; ++j) {
      global float* other = partial_sums(meeting, min(segment + j, meeting.last));
      UNROLL
      for (int i = 0; i < SUM_VECTORS; ++i) {
        const float4 loaded = observe_float4(other + 128 * i);
        sums[i] += j == 0 || segment + j <= meeting.last ? loaded : 0.0f;
      }
    }
  }
}

// The same two for a tile of a StreamK.
INLINE bool hand_over(StreamK plan, uint tile, const float4* sums, global float* partials, global uint* counters) {
  return leave_segment(meeting_of(plan, tile, partials, counters), sums);
}

INLINE void add_partials(StreamK plan, uint tile, float4* sums, global float* partials) {
  add_segments(meeting_of(plan, tile, partials, 0), sums);
}
