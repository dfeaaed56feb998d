// A ring of SLOTS rounds of weights in local memory. One lane, in a warp of its own, fills it with whatever the workers
// will multiply next, of this product, the next or the next layer. So weights keep coming while the workers wait for
// other work-groups. They cannot ask for the weights themselves: starting a copy blocks while earlier ones are under
// way.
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
  Gate filled[SLOTS], emptied[SLOTS];
  // The product that the workers have begun, counted through all layers.
  volatile int begun;
} Ring;

// How far the filler, or a worker, has come round the ring.
typedef struct {
  int slot;
  uint parity;
} Lap;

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

INLINE void advance(Lap* lap) {
  if (++lap->slot == SLOTS) lap->slot = 0, lap->parity ^= 1;
}

INLINE void prepare_slot(local Ring* ring, int slot) {
  prepare_gate(ring->filled + slot, 1), prepare_gate(ring->emptied + slot, SUBGROUPS);
}

// Starts to copy the round that begins with piece `first`.
INLINE void fill_slot(local Ring* ring, int slot, Job job, uint first) {
  local Round* round = ring->rounds + slot;
  local Gate* gate = ring->filled + slot;
  const uint at = job.first * job.matrix.groups + groups_before(first, job);
  const uint groups = groups_before(min(first + SUBGROUPS, piece_count(job)), job) - groups_before(first, job);
  arrive_expecting(gate, groups * (GROUP_BYTES + 32 + GROUP_ZERO_BYTES));
  copy_bulk(round->scales, job.weights + (job.matrix.scales_at + at * 32), groups * 32, gate);
  if (GROUP_ZERO_BYTES > 0) copy_bulk(round->zeros, job.weights + (job.matrix.zeros_at + at * 16), groups * 16, gate);
  copy_bulk(round->codes, job.weights + at * GROUP_BYTES, groups * GROUP_BYTES, gate);
}

#if INLINE_PTX

INLINE void fill_product(local Ring* ring, Lap* lap, int product, global const uchar* weights, Matrix matrix,
                         Crew crew) {
  KEEP_LOOP
  for (int index = crew.rank; index * matrix.job_tiles < matrix.tiles; index += crew.size) {
    const Job job = job_at(index, weights, matrix);
    KEEP_LOOP
    for (uint first = 0; first < piece_count(job); first += SUBGROUPS) {
      await_gate(ring->emptied + lap->slot, lap->parity ^ 1);
      const int earlier = lap->slot - (ring->begun >= product ? WANTED_ROUNDS : EARLY_ROUNDS);
      await_gate(ring->filled + (earlier < 0 ? earlier + SLOTS : earlier), lap->parity ^ (earlier < 0));
      fill_slot(ring, lap->slot, job, first);
      advance(lap);
    }
  }
}

INLINE void await_round(local Ring* ring, Lap lap, Job job, uint first) {
  await_gate(ring->filled + lap.slot, lap.parity);
}

INLINE void release_round(local Ring* ring, Lap lap) {
  subgroup_barrier();
  if (subgroup_lane() == 0) arrive(ring->emptied + lap.slot);
}

#else

// On a CPU one warp cannot wait for another, so there is no filler, and the workers fetch each round as they get to it.
INLINE void await_round(local Ring* ring, Lap lap, Job job, uint first) {
  if (get_local_id(0) == 0) fill_slot(ring, lap.slot, job, first);
  workers_barrier();
}

INLINE void release_round(local Ring* ring, Lap lap) {}

#endif
