// Chooses each token's TOP_K of EXPERTS experts, best first, and weighs them by the softmax of their scores: over all
// experts, or with RENORMALISE over the chosen ones. With HAS_FACTORS a weight is then multiplied by its expert's
// factor.
//
// A work-group takes one token and holds its scores in registers. Each of TOP_K rounds takes out the largest, or the
// first of several. A work-group of one sub-group does that without a barrier, and with HAS_REDUX in two instructions.
#include "subgroup.h"
#ifdef HAS_REDUX
#include "mma.h"
#endif

#define HELD CEIL_DIV(EXPERTS, GROUP_SIZE)
#if HELD <= 32
#define UNROLL_HELD UNROLL
#else
#define UNROLL_HELD
#endif

// Unsigned numbers in the order of the scores, of which none is 0. A NaN counts as infinity.
INLINE uint rank_key(float score) {
  const uint bits = as_uint(isnan(score) ? INFINITY : score + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE float score_of(uint key) { return as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

INLINE uint subgroup_largest(uint x) {
#ifdef HAS_REDUX
  x = warp_largest_uint(x);
#elif INLINE_PTX || defined(SUBGROUPS_BY_SHFL)
  UNROLL
  for (int mask = SUBGROUP_SIZE / 2; mask > 0; mask /= 2) x = max(x, as_uint(subgroup_xor(as_float(x), mask)));
#elif TIER != TIER_PORTABLE
  x = sub_group_reduce_max(x);
#endif
  return x;
}

// The work-group's best of the items' (key, expert). `shared` holds one for each sub-group.
INLINE uint2 group_best(uint2 own, local ulong* shared) {
  const uint key = subgroup_largest(own.x), inverted = subgroup_largest(own.x == key ? ~own.y : 0);
  if (SUBGROUPS == 1) return (uint2)(key, ~inverted);
  if (subgroup_lane() == 0) shared[subgroup_index()] = upsample(key, inverted);
  barrier(CLK_LOCAL_MEM_FENCE);
  ulong best = 0;
  for (int i = 0; i < SUBGROUPS; ++i) best = max(best, shared[i]);
  barrier(CLK_LOCAL_MEM_FENCE);
  return (uint2)((uint)(best >> 32), ~(uint)best);
}

KERNEL expert_routing(global const float* restrict scores, global const float* restrict factors,
                      global float* restrict weights, global int* restrict experts) {
  local ulong bests[SUBGROUPS];
  local float sums[SUBGROUPS];
  local uint2 chosen[TOP_K];
  const size_t token = get_group_id(0);
  const uint item = get_local_id(0);
  uint keys[HELD];
  UNROLL_HELD
  for (uint i = 0; i < HELD; ++i) {
    const uint expert = i * GROUP_SIZE + item, key = rank_key(scores[token * EXPERTS + min(expert, EXPERTS - 1u)]);
    keys[i] = expert < EXPERTS ? key : 0;
  }

  KEEP_LOOP
  for (int rank = 0; rank < TOP_K; ++rank) {
    uint2 own = 0;
    UNROLL_HELD
    for (uint i = 0; i < HELD; ++i) own = keys[i] > own.x ? (uint2)(keys[i], i * GROUP_SIZE + item) : own;
    const uint2 best = group_best(own, bests);
    if (item == 0) chosen[rank] = best;
    UNROLL_HELD
    for (uint i = 0; i < HELD; ++i) keys[i] = i * GROUP_SIZE + item == best.y ? 0 : keys[i];
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  const float top = score_of(chosen[0].x);
  float total = 0.0f;
  for (int rank = item; rank < TOP_K; rank += GROUP_SIZE) total += exp(score_of(chosen[rank].x) - top);
  UNROLL_HELD
  for (uint i = 0; i < HELD; ++i) total += RENORMALISE || keys[i] == 0 ? 0.0f : exp(score_of(keys[i]) - top);
  total = group_sum(total, sums);
  for (int rank = item; rank < TOP_K; rank += GROUP_SIZE) {
    const uint2 own = chosen[rank];
    experts[token * TOP_K + rank] = own.y;
    weights[token * TOP_K + rank] = exp(score_of(own.x) - top) / total * (HAS_FACTORS ? factors[own.y] : 1.0f);
  }
}
