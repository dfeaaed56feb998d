// A ring of SLOTS rounds of weights in local memory. One lane of the producer warp fills it by TMA with whatever the
// consumer warps (the first WORKERS items) will multiply next, of this product, the next or the next layer. So weights
// keep coming while the consumers wait for other work-groups. They cannot ask for the weights themselves: starting a
// copy blocks while earlier ones are under way.
//
// A piece is four groups of one tile, or the tile's last few. A round is a piece for each warp, and lies in one
// stretch.
#pragma once
#include "bulk_copy.h"
#include "decoder.h"
#include "subgroup.h"

#define GROUP_BYTES (8 * W_GROUP)
#ifdef W_ZERO_TYPE
#define GROUP_ZERO_BYTES 16
#else
#define GROUP_ZERO_BYTES 0
#endif

// The rounds that may be on their way at once. Two are needed for all of memory's speed, but then the loads by which
// work-groups wait for each other queue behind them. So weights that are not wanted yet come one round at a time.
#define WANTED_ROUNDS 2
#define EARLY_ROUNDS 1

// Copies to an address that is no multiple of 128 run at half speed.
typedef struct __attribute__((aligned(128))) {
  uint4 codes[4 * SUBGROUPS][GROUP_BYTES / 16];
  uint scales[4 * SUBGROUPS][8];
  ushort zeros[4 * SUBGROUPS][8];
} Round;

typedef struct {
  Round rounds[SLOTS];
  Mbarrier full[SLOTS], empty[SLOTS];
  // The product that the consumers have begun, counted through all layers.
  volatile int begun;
} Ring;

// How far the producer, or a consumer, has come round the ring.
typedef struct {
  int slot;
  uint phase;
} RingPosition;

// The tiles [first, end) of a matrix.
typedef struct {
  global const uchar* weights;
  Matrix matrix;
  int first, end;
} Job;

INLINE Job job_at(int index, global const uchar* weights, Matrix matrix) {
  const Job job = {weights, matrix, index * matrix.job_tiles, min((index + 1) * matrix.job_tiles, matrix.tiles)};
  return job;
}

INLINE uint tile_pieces(Job job) { return CEIL_DIV(job.matrix.groups, 4); }
INLINE uint piece_count(Job job) { return (job.end - job.first) * tile_pieces(job); }

INLINE uint groups_before(uint piece, Job job) {
  return 4 * piece - piece / tile_pieces(job) * (4 * tile_pieces(job) - job.matrix.groups);
}

INLINE void advance(RingPosition* position) {
  if (++position->slot == SLOTS) position->slot = 0, position->phase ^= 1;
}

INLINE void init_slot(local Ring* ring, int slot) {
  mbarrier_init(ring->full + slot, 1), mbarrier_init(ring->empty + slot, SUBGROUPS);
}

// Starts to copy the round that begins with piece `first`.
INLINE void fill_slot(local Ring* ring, int slot, Job job, uint first) {
  local Round* round = ring->rounds + slot;
  local Mbarrier* full = ring->full + slot;
  const uint at = job.first * job.matrix.groups + groups_before(first, job);
  const uint groups = groups_before(min(first + SUBGROUPS, piece_count(job)), job) - groups_before(first, job);
  mbarrier_arrive_expect_tx(full, groups * (GROUP_BYTES + 32 + GROUP_ZERO_BYTES));
  copy_bulk(round->scales, job.weights + (job.matrix.scales_at + at * 32), groups * 32, full);
  if (GROUP_ZERO_BYTES > 0) copy_bulk(round->zeros, job.weights + (job.matrix.zeros_at + at * 16), groups * 16, full);
  copy_bulk(round->codes, job.weights + at * GROUP_BYTES, groups * GROUP_BYTES, full);
}

#if INLINE_PTX

INLINE void produce_weights(local Ring* ring, RingPosition* position, int product, global const uchar* weights,
                            Matrix matrix, Residents residents) {
  KEEP_LOOP
  for (int index = residents.rank; index * matrix.job_tiles < matrix.tiles; index += residents.size) {
    const Job job = job_at(index, weights, matrix);
    KEEP_LOOP
    for (uint first = 0; first < piece_count(job); first += SUBGROUPS) {
      mbarrier_wait(ring->empty + position->slot, position->phase ^ 1);
      const int earlier = position->slot - (ring->begun >= product ? WANTED_ROUNDS : EARLY_ROUNDS);
      mbarrier_wait(ring->full + (earlier < 0 ? earlier + SLOTS : earlier), position->phase ^ (earlier < 0));
      fill_slot(ring, position->slot, job, first);
      advance(position);
    }
  }
}

INLINE void await_round(local Ring* ring, RingPosition position, Job job, uint first) {
  mbarrier_wait(ring->full + position.slot, position.phase);
}

INLINE void release_round(local Ring* ring, RingPosition position) {
  subgroup_barrier();
  if (subgroup_lane() == 0) mbarrier_arrive(ring->empty + position.slot);
}

#else

// On a CPU one warp cannot wait for another, so there is no producer warp, and the consumers fetch each round as they
// get to it.
INLINE void await_round(local Ring* ring, RingPosition position, Job job, uint first) {
  if (get_local_id(0) == 0) fill_slot(ring, position.slot, job, first);
  workers_barrier();
}

INLINE void release_round(local Ring* ring, RingPosition position) {}

#endif
