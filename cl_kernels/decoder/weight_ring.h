// A ring of rounds of weights in local memory (matrices.h). The producer warp fills it with whatever the consumer warps
// (the first WORKERS items) will multiply next, in this stage or a later one. So weights keep coming while the
// consumers wait for other work-groups. They cannot ask for the weights themselves: starting a copy blocks while
// earlier ones are under way.
//
// Constants: RING_BYTES, RING_SLACK, and BULK_COPIES if the device has TMA. A round is fetched once at most
// WANTED_BYTES of its like are still on their way, which gives all of memory's speed. But then the loads by which
// work-groups wait for each other queue behind them, so for weights that are not wanted yet the limit is EARLY_BYTES.
#pragma once
#include "bulk_copy.h"
#include "matrices.h"

// One for each lane of the producer.
#define RING_ROUNDS 32

// Copies to an address that is no multiple of 128 run at half speed.
typedef struct __attribute__((aligned(128))) {
  // A piece that lies past the end of its range is read all the same.
  uchar bytes[RING_BYTES + RING_SLACK];
  Mbarrier full[RING_ROUNDS], empty[RING_ROUNDS];
  // The latest stage whose input the consumers have.
  volatile int begun;
} Ring;

// How far the producer, or a consumer, has come: the number of the next round, and the end of the last.
typedef struct {
  uint round, end;
} RingPosition;

// Where the next round starts. None wraps round.
INLINE uint place_round(RingPosition* position, uint bytes) {
  const uint start = position->end + bytes <= RING_BYTES ? position->end : 0;
  position->end = start + bytes;
  return start;
}

INLINE void init_round(local Ring* ring, int round) {
  mbarrier_init(ring->full + round, BULK_COPIES ? 1 : 32), mbarrier_init(ring->empty + round, SUBGROUPS);
}

// Lines of equal length that lie at equal distances.
typedef struct {
  local uchar* to;
  global const uchar* from;
  size_t from_pitch;
  int to_pitch, count, bytes;
} Lines;

// With BULK_COPIES for one lane, and else for a whole warp.
INLINE void copy_lines(Lines lines, local Mbarrier* full) {
  if (lines.bytes == 0) return;
  if (lines.bytes == lines.to_pitch && lines.bytes == lines.from_pitch) lines.bytes *= lines.count, lines.count = 1;
  KEEP_LOOP
  for (int i = 0; i < lines.count; ++i, lines.to += lines.to_pitch, lines.from += lines.from_pitch) {
#if BULK_COPIES
    copy_bulk(lines.to, lines.from, lines.bytes, full);
#else
    local uint4* to = (local uint4*)lines.to + subgroup_lane();
    global const uint4* from = (global const uint4*)lines.from + subgroup_lane();
    int left = lines.bytes / 16;
    KEEP_LOOP
    for (; left >= 8 * 32; left -= 8 * 32, to += 8 * 32, from += 8 * 32) {
      UNROLL
      for (int j = 0; j < 8 * 32; j += 32) copy_async(to + j, from + j);
    }
    UNROLL
    for (int j = 0; j < 8 * 32; j += 32) {
      if (j + subgroup_lane() < left) copy_async(to + j, from + j);
    }
#endif
  }
}

// Part of a matrix. Its tiles count from the start of the stack.
typedef struct {
  long first_tile;
  int tiles, first_column, columns;
} Patch;

INLINE Patch patch_of(constant Matrix* m, Job job, int expert, int tile, int turn) {
  const int first = job.first_column + turn * stretch_of(m);
  // The mma layout keeps 64 columns together.
  const int end = min(first + stretch_of(m), min(job.first_column + m->range, m->columns));
  const Patch patch = {(long)expert * m->tiles + tile, min(m->round_tiles, job.end_tile - tile), first,
                       max(end - first, 0)};
  return patch;
}

INLINE Lines table_lines(constant Matrix* m, local uchar* to, global const uchar* table, int entry_bytes, Patch patch) {
  const int first = (uint)patch.first_column / m->group, bytes = 16 * entry_bytes;
  const int groups = patch.columns == 0
                         ? 0
                         : min(m->groups, (int)CEIL_DIV((uint)(patch.first_column + patch.columns), m->group)) - first;
  if (m->band_tiles == 0) {
    return (Lines){to,
                   table + (patch.first_tile * m->groups + first) * bytes,
                   m->groups * bytes,
                   m->round_groups * bytes,
                   patch.tiles,
                   groups * bytes};
  }
  return (Lines){to,
                 table + (first * m->all_tiles + patch.first_tile) * bytes,
                 m->all_tiles * bytes,
                 m->round_tiles * bytes,
                 groups,
                 patch.tiles * bytes};
}

// For a whole warp.
INLINE void fill_round(local uchar* to, local Mbarrier* full, constant Matrix* m, global const uchar* weights,
                       Patch patch) {
  const int band_shift = m->band_tiles / 2, column_bytes = 2 * m->bits << band_shift;
  const Lines codes = {to,
                       weights + ((patch.first_tile >> band_shift) * m->columns + patch.first_column) * column_bytes,
                       (size_t)m->columns * column_bytes,
                       m->round_columns * column_bytes,
                       patch.tiles >> band_shift,
                       patch.columns * column_bytes};
  const Lines scales = table_lines(m, to + m->round_scales_at, weights + m->scales_at, m->scale_bytes, patch);
  const Lines zeros = table_lines(m, to + m->round_zeros_at, weights + m->zeros_at, m->zero_bytes, patch);
#if BULK_COPIES
  if (!is_elected()) return;
  mbarrier_arrive_expect_tx(full, codes.count * codes.bytes + scales.count * scales.bytes + zeros.count * zeros.bytes);
#endif
  copy_lines(codes, full), copy_lines(scales, full), copy_lines(zeros, full);
  if (!BULK_COPIES) mbarrier_arrive_after_copies(full);
}

#if INLINE_PTX

INLINE void await_phase(local Mbarrier* mbarriers, uint round) {
  mbarrier_wait(mbarriers + round % RING_ROUNDS, round / RING_ROUNDS % 2);
}

INLINE local const uchar* await_round(local Ring* ring, RingPosition* position, constant Matrix* m,
                                      global const uchar* weights, Patch patch) {
  await_phase(ring->full, position->round);
  return ring->bytes + place_round(position, m->round_bytes);
}

INLINE void release_round(local Ring* ring, RingPosition* position) {
  subgroup_barrier();
  if (subgroup_lane() == 0) mbarrier_arrive(ring->empty + position->round % RING_ROUNDS);
  ++position->round;
}

#else

// On a CPU one warp cannot wait for another, so there is no producer warp, and the consumers fetch each round as they
// get to it.
EMULATED void fill_emulated(local uchar* to, local Mbarrier* full, constant Matrix* m, global const uchar* weights,
                            Patch patch) {
  fill_round(to, full, m, weights, patch);
}

INLINE local const uchar* await_round(local Ring* ring, RingPosition* position, constant Matrix* m,
                                      global const uchar* weights, Patch patch) {
  local uchar* round = ring->bytes + place_round(position, m->round_bytes);
  if (subgroup_index() == 0) fill_emulated(round, ring->full, m, weights, patch);
  workers_barrier();
  return round;
}

INLINE void release_round(local Ring* ring, RingPosition* position) { workers_barrier(); }

#endif
