// The stages of a mixture of experts around its products. Constants: EXPERTS, TOP_K, RENORMALISE and COMBINE_WIDTH.
#pragma once
#include "matrices.h"

#ifdef EXPERTS

#define LANE_EXPERTS CEIL_DIV(EXPERTS, 32)

// Unsigned numbers in the order of the scores, of which none is 0. As in expert_routing.cl, a NaN counts as infinity.
INLINE uint rank_key(float score) {
  const uint bits = as_uint(isnan(score) ? INFINITY : score + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE float score_of(uint key) { return as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// A warp picks a row's experts, the best first, and lane i keeps the i-th.
INLINE void route_row(Channel scores, int row, local Routing* routing, global int* trace) {
  const int lane = subgroup_lane();
  uint keys[LANE_EXPERTS];
  for (uint trips = 0, late = 1; warp_any(late); count_trip(&trips)) {
    late = 0;
    UNROLL
    for (int i = 0; i < LANE_EXPERTS; ++i) keys[i] = look_at(scores, row * EXPERTS + min(32 * i + lane, EXPERTS - 1));
    UNROLL
    for (int i = 0; i < LANE_EXPERTS; ++i) late |= (keys[i] ^ scores.tag) & scores.mask;
  }
  UNROLL
  for (int i = 0; i < LANE_EXPERTS; ++i)
    keys[i] = 32 * i + lane < EXPERTS ? rank_key(as_float(keys[i] & ~scores.mask)) : 0;

  uint own_key = 0, own_expert = 0;
  KEEP_LOOP
  for (int rank = 0; rank < TOP_K; ++rank) {
    uint best = 0, first = 0;
    UNROLL
    for (int i = 0; i < LANE_EXPERTS; ++i) {
      if (keys[i] > best) best = keys[i], first = 32 * i + lane;
    }
    const uint key = warp_largest_uint(best), expert = ~warp_largest_uint(best == key ? ~first : 0);
    if (lane == rank) own_key = key, own_expert = expert;
    UNROLL
    for (int i = 0; i < LANE_EXPERTS; ++i) keys[i] = 32 * i + lane == expert ? 0 : keys[i];
  }
  const float top = score_of(subgroup_get(own_key, 0)), weight = lane < TOP_K ? exp(score_of(own_key) - top) : 0.0f;
  float total = weight;
  UNROLL
  for (int i = 0; i < LANE_EXPERTS; ++i) total += RENORMALISE || keys[i] == 0 ? 0.0f : exp(score_of(keys[i]) - top);
  total = subgroup_sum(total);
  if (lane < TOP_K)
    routing->experts[row * TOP_K + lane] = own_expert, routing->weights[row * TOP_K + lane] = weight / total;
  if (lane < TOP_K && trace) trace[row * TOP_K + lane] = own_expert;
}

// Every work-group routes for itself, which saves an exchange. The experts' weights are wanted at once.
INLINE void run_routing(Stage stage, int index, Residents place, local Routing* routing, volatile local int* begun) {
  const Channel scores = channel_of(stage, 0);
  global int* trace = buffer_of(stage, OUTPUT_BUFFER);
  KEEP_LOOP
  for (int row = subgroup_index(); row < ROWS; row += SUBGROUPS)
    route_row(scores, row, routing, place.rank == 0 ? trace : 0);
  workers_barrier();
  if (get_local_id(0) == 0) *begun = index + 1, ++routing->count;
}

#define COMBINE_RESIDUAL_INPUT 3
#define COMBINE_BATCH (TOP_K < 10 ? TOP_K : 10)
// A job is few vectors, so that many work-groups share the loads.
#define COMBINE_ITEMS 64

INLINE void run_combine(Stage stage, Residents place, local const Routing* routing) {
  FOR_JOBS(job, place, CEIL_DIV(ROWS * COMBINE_WIDTH, 4 * COMBINE_ITEMS)) {
    const Channel rows = channel_of(stage, 0), residual = channel_of(stage, COMBINE_RESIDUAL_INPUT);
    const Channel output = channel_of(stage, OUTPUT_BUFFER);
    const uint at = 4 * (job * COMBINE_ITEMS + get_local_id(0)), row = at / COMBINE_WIDTH, column = at % COMBINE_WIDTH;
    if (get_local_id(0) < COMBINE_ITEMS) {
      float4 addend = 0.0f, sum = 0.0f;
      if (residual.at) RECEIVE_IF(row < ROWS, &addend, 1, residual, i, at);
      KEEP_LOOP
      for (int first = 0; first < TOP_K; first += COMBINE_BATCH) {
        float4 parts[COMBINE_BATCH];
        RECEIVE_IF(row < ROWS, parts, COMBINE_BATCH, rows, i,
                   (row * TOP_K + min(first + i, TOP_K - 1)) * COMBINE_WIDTH + column);
        UNROLL
        for (int i = 0; i < COMBINE_BATCH; ++i) {
          if (row < ROWS && first + i < TOP_K)
            sum += routing->weights[row * TOP_K + first + i] * untagged(rows, parts[i]);
        }
      }
      if (row < ROWS) send4_to(output, at, sum + untagged(residual, addend));
    }
    workers_barrier();
  }
}

#endif
