// Reduces rows that lie contiguous in memory (inner = 1), in vectors of VECTOR elements with LOADS in flight.
//
// LANES items share a row: one, a sub-group, or the work-group. With SPLIT, the work-groups along the second dimension
// share it too, each a stretch, and the last to finish combines them. Constants: those above and reduce.h's.
#include "reduce.h"
#include "subgroup.h"

INLINE Result combine_lanes(Result own, local Result* shared) {
#if SUBGROUP_SIZE > 1 && LANES >= SUBGROUP_SIZE && (INLINE_PTX || defined(HAS_BLOCK_READS))
  UNROLL
  for (int mask = SUBGROUP_SIZE / 2; mask > 0; mask /= 2) {
    ResultWords other = {own};
    UNROLL
    for (int w = 0; w < RESULT_WORDS; ++w) other.words[w] = as_uint(subgroup_xor(as_float(other.words[w]), mask));
    own = combine(own, other.result);
  }
  if (LANES == SUBGROUP_SIZE) return own;
  if (subgroup_lane() == 0) shared[subgroup_index()] = own;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = 1; i < SUBGROUPS && get_local_id(0) == 0; ++i) own = combine(own, shared[i]);
  return own;
#else
  return combine_in_group(own, shared, get_local_id(0) % LANES, LANES, 1);
#endif
}

KERNEL reduce_rows(REDUCE_ARGUMENTS) {
  local Result shared[GROUP_SIZE];
  local int flag;
  const int lane = get_local_id(0) % LANES, part = get_group_id(1), parts = get_num_groups(1);
  const long row = get_global_id(0) / LANES, length = row < outer ? size : 0;
  // Up to the first aligned address, and behind the last whole vector, elements come one by one.
  const long head = min(length, -(row * size) & (VECTOR - 1)), vectors = (length - head) / VECTOR;
  const long stretch = SPLIT ? CEIL_DIV(vectors, parts * LANES * LOADS) * LANES * LOADS : vectors;
  const long end = min(vectors, (part + 1) * stretch);
  x += row * size;

  Result results[VECTOR];
  REDUCE_PACKS(results, x + head, VECTOR, part * stretch + lane, end)

  Result own = nothing();
  UNROLL
  for (int e = 0; e < VECTOR; ++e) {
#ifdef INDEX_TYPE
    if (results[e].position != LONG_MAX) results[e].position = head + results[e].position * VECTOR + e;
#endif
    own = combine(own, results[e]);
  }
  Result edges = nothing();
  for (long j = lane; part == 0 && j < length - vectors * VECTOR; j += LANES) {
    const long position = j < head ? j : j + vectors * VECTOR;
    edges = append(edges, x[position], position);
  }
  own = combine_lanes(combine(own, edges), shared);

#if SPLIT
  if (lane == 0) publish_result(partials, row * parts + part, own);
  const bool finishes = arrives_last(counters + row, parts, &flag);
  own = nothing();
  for (int p = lane; finishes && p < parts; p += LANES) own = combine(own, observe_result(partials, row * parts + p));
  own = combine_lanes(own, shared);
#else
  const bool finishes = row < outer;
#endif
  if (finishes && lane == 0) store_result(values, positions, row, own, divisor);
}
