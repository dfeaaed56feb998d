// A ring of SLOTS rounds of weights in local memory. One lane, in a warp of its own, fills it with whatever the workers
// will multiply next, of this product, the next or the next layer. So weights keep coming while the workers wait for
// other work-groups. They cannot ask for the weights themselves: starting a copy blocks while earlier ones are under way.
//
// A piece is four groups of one tile, or the tile's last few. A round is a piece for each warp, and lies in one stretch.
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

#ifndef PARTS
#define PARTS 2
#endif
#ifndef WIDE
#define WIDE 6
#endif
#ifndef X_PACE
#define X_PACE 500
#endif
#ifndef NARROW
#define NARROW 2
#endif
#define PART_GROUPS (4 * SUBGROUPS / PARTS)

#ifndef X_ALIGN
#define X_ALIGN 128
#endif
typedef struct __attribute__((aligned(X_ALIGN))) {
  uint4 codes[4 * SUBGROUPS][GROUP_BYTES / 16];
  uint scales[4 * SUBGROUPS][8];
  ushort zeros[4 * SUBGROUPS][8];
} Round;

typedef struct {
  Round rounds[SLOTS];
  Gate filled[SLOTS * PARTS], emptied[SLOTS];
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
  prepare_gate(ring->emptied + slot, SUBGROUPS);
  for (int part = 0; part < PARTS; ++part) prepare_gate(ring->filled + slot * PARTS + part, 1);
}

// Starts to copy the round that begins with piece `first`.
INLINE void fill_slot(local Ring* ring, Lap lap, int product, Job job, uint first) {
  local Round* round = ring->rounds + lap.slot;
  uint at = job.first * job.matrix.groups + groups_before(first, job);
#ifdef X_SAME
  at = job.first / job.matrix.job_tiles * 28;
#endif
#ifdef X_INTERLEAVE
  at = min(first / 7 * CEIL_DIV(job.matrix.tiles, job.matrix.job_tiles) + job.first / job.matrix.job_tiles, job.matrix.tiles * job.matrix.groups / 28u - 1) * 28;
#endif
#ifdef X_NO_COPY
  const int groups = 0;
#else
  const int groups = groups_before(min(first + SUBGROUPS, piece_count(job)), job) - groups_before(first, job);
#endif
  KEEP_LOOP
  for (int part = 0; part < PARTS; ++part) {
    const int index = lap.slot * PARTS + part, earlier = index - (ring->begun >= product ? WIDE : NARROW);
    await_gate(ring->filled + (earlier < 0 ? earlier + SLOTS * PARTS : earlier), lap.parity ^ (earlier < 0));
    local Gate* gate = ring->filled + index;
    const int bytes = clamp(groups - part * PART_GROUPS, 0, PART_GROUPS) * GROUP_BYTES;
#ifdef X_NO_TABLES
    arrive_expecting(gate, bytes);
    if (0)
#endif
    arrive_expecting(gate, bytes + (part == 0 ? groups * (32 + GROUP_ZERO_BYTES) : 0));
    if (bytes == 0) continue;
    copy_bulk(round->codes[part * PART_GROUPS], job.weights + (at + part * PART_GROUPS) * GROUP_BYTES, bytes, gate);
#ifdef X_NO_TABLES
    continue;
#endif
    if (part > 0) continue;
    copy_bulk(round->scales, job.weights + (job.matrix.scales_at + at * 32), groups * 32, gate);
    if (GROUP_ZERO_BYTES > 0) copy_bulk(round->zeros, job.weights + (job.matrix.zeros_at + at * 16), groups * 16, gate);
  }
}

#if INLINE_PTX

INLINE void fill_product(local Ring* ring, Lap* lap, int product, global const uchar* weights, Matrix matrix, Crew crew) {
  KEEP_LOOP
  for (int index = crew.rank; index * matrix.job_tiles < matrix.tiles; index += crew.size) {
    const Job job = job_at(index, weights, matrix);
    uint ahead = 0;
    KEEP_LOOP
    for (uint first = 0; first < piece_count(job); first += SUBGROUPS) {
#ifdef X_AHEAD
      const uint here = groups_before(first, job), limit = min(here + X_AHEAD, groups_before(piece_count(job), job));
      ahead = max(ahead, here);
      while (ahead + 8 <= limit && ring->begun < product && (X_WHICH >> product % 4 & 1) && !is_open(ring->emptied + lap->slot, lap->parity ^ 1)) {
        const uint t = ticks();
        await_gate(ring->filled + (lap->slot == 0 ? SLOTS : lap->slot) * PARTS - 1, lap->parity ^ (lap->slot == 0));
        prefetch_bulk(weights + (job.first * matrix.groups + ahead) * GROUP_BYTES, 8 * GROUP_BYTES);
        ahead += 8;
        while (ticks() - t < X_PACE) {}
      }
#endif
      await_gate(ring->emptied + lap->slot, lap->parity ^ 1);
      fill_slot(ring, *lap, product, job, first);
      advance(lap);
    }
  }
}

INLINE void await_round(local Ring* ring, Lap lap, Job job, uint first) {
  UNROLL
  for (int part = 0; part < PARTS; ++part) await_gate(ring->filled + lap.slot * PARTS + part, lap.parity);
}

INLINE void release_round(local Ring* ring, Lap lap) {
  subgroup_barrier();
  if (subgroup_lane() == 0) arrive(ring->emptied + lap.slot);
}

#else

// On a CPU one warp cannot wait for another, so there is no filler, and the workers fetch each round as they get to it.
INLINE void await_round(local Ring* ring, Lap lap, Job job, uint first) {
  if (get_local_id(0) == 0) fill_slot(ring, lap, 0, job, first);
  workers_barrier();
}

INLINE void release_round(local Ring* ring, Lap lap) {}

#endif
