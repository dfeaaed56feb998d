// The warp that walks the stages ahead of the others, and fills the ring with their weights (weight_ring.h).
#pragma once
#include "attention_rows.h"
#include "product_parts.h"

#if INLINE_PTX

// Its places count the bytes of earlier laps of the ring too.
typedef struct {
  RingPosition position;
  uint laps;
  // The first round that is not known to have been used, and its start.
  uint unused, unused_start;
  // Lane i has the start of the latest round with mbarriers i.
  uint start;
} Producer;

// Waits until the round that has just been given its `start` may be fetched. One warp runs this for every round, each
// instruction after the last, so it is kept short.
INLINE void make_room(Producer* p, local Ring* ring, uint start, int bytes, int stage) {
  const uint round = p->position.round;
  const uint depth = min(1 + (ring->begun >= stage ? WANTED_BYTES / bytes : EARLY_BYTES / bytes), RING_ROUNDS / 2);
  if (start == 0) p->laps += RING_BYTES;
  if (subgroup_lane() == round % RING_ROUNDS) p->start = p->laps + start;
  while (round - p->unused == RING_ROUNDS - 1 || p->laps + start + bytes - p->unused_start > RING_BYTES) {
    p->unused_start = subgroup_get(p->start, (p->unused + 1) % RING_ROUNDS);
    await_phase(ring->empty, p->unused++);
  }
  if (round >= depth) await_phase(ring->full, round - depth);
}

// A stage's small vectors would otherwise come from memory just when they are needed.
INLINE void prefetch_vector(global const float* from, int count) {
  KEEP_LOOP
  for (int i = 16 * subgroup_lane(); from && i < count; i += 16 * 32)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(from + i));
}

// `routings` is the number of routing stages before this one.
INLINE void produce(Producer* p, constant Matrix* m, local Ring* ring, local const Routing* routing, int routings,
                    Stage stage, int index, Residents place) {
  global const uchar* weights = buffer_of(stage, WEIGHTS_INPUT);
  global const float *gamma = buffer_of(stage, GAMMA_INPUT), *bias = buffer_of(stage, BIAS_INPUT);
  if (place.rank == 0) prefetch_vector(gamma, m->k), prefetch_vector(bias, m->n);
  if (m->copies_of_row > 0) {
    // The consumers' own waits are bounded, and they need nothing of this warp before they route.
    while (subgroup_get(routing->count, 0) < routings) continue;
    mem_fence(CLK_LOCAL_MEM_FENCE);
  }
  FOR_JOBS(number, place, job_count(m)) {
    const Job job = job_at(m, number);
    const int expert = expert_of(m, job, routing);
    KEEP_LOOP
    for (int tile = job.first_tile; tile < job.end_tile; tile += m->round_tiles) {
      KEEP_LOOP
      for (int turn = 0; turn < m->turns; ++turn) {
        const uint start = place_round(&p->position, m->round_bytes);
        make_room(p, ring, start, m->round_bytes, index);
        fill_round(ring->bytes + start, ring->full + p->position.round++ % RING_ROUNDS, m, weights,
                   patch_of(m, job, expert, tile, turn));
      }
    }
  }
}

// Brings the first tiles of this work-group's keys and values into the L2 cache, a lane for each.
INLINE void prefetch_keys(Stage stage, Residents place, global const int* step, local const RowKeys* rows) {
  global const float *q_gamma = buffer_of(stage, Q_GAMMA_INPUT), *k_gamma = buffer_of(stage, K_GAMMA_INPUT);
  global const float* sinks = buffer_of(stage, SINKS_INPUT);
  if (place.rank == 0) prefetch_vector(q_gamma, D), prefetch_vector(k_gamma, D), prefetch_vector(sinks, HEADS);
  if (!BULK_COPIES || place.rank >= KV_HEADS * slot_count(rows)) return;
  Head h;
  const KeyJob job = key_job(stage, step, rows, place.rank, &h);
  const int key = job.first_key + subgroup_lane() / 2 * 16;
  if (key >= min(job.end_key, job.first_key + TILE_STRIDE)) return;
  const KvRow first = kv_row(subgroup_lane() % 2 ? h.v : h.k, D, page_at(h.pages, key), key, h.kv_head);
  prefetch_bulk(first.elements, 16 * D * KV_BYTES), prefetch_bulk(first.scale, 16 * sizeof(float));
}

#define PRODUCE(KIND) \
  case KIND: produce(&producer, matrices + KIND, ring, routing, routings, stage, index, place); break;

INLINE void run_producer(local Ring* ring, local const Routing* routing, global const Stage* stages, int count,
                         Residents residents, global const int* step, local const RowKeys (*row_keys)[ROWS]) {
  Producer producer = {{0, 0}, 0, 0, RING_BYTES};
  int routings = 0;
  Stage next = stages[subgroup_lane()];
  KEEP_LOOP
  for (int index = 0; index < count; ++index) {
    const Stage stage = next;
    next = stages[32 * (index + 1) + subgroup_lane()];
    routings += type_of(stage) == ROUTING_STAGE;
    const Residents place = place_in(stage, residents);
    if (type_of(stage) == ATTENTION_STAGE) prefetch_keys(stage, place, step, row_keys[kind_of(stage)]);
    if (type_of(stage) != PRODUCT_STAGE) continue;
    switch (kind_of(stage)) { FOR_PRODUCTS(PRODUCE) }
  }
  if (!BULK_COPIES) asm volatile("cp.async.wait_all;" ::: "memory");
}

#endif
