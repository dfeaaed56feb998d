// Reduces over an axis that is not the innermost. An item takes VECTOR neighbouring outputs, with LOADS loads in
// flight.
//
// A work-group is COLUMNS items wide and LANES deep; the lanes take turns along the axis. With SPLIT, the work-groups
// along the second dimension each take a stretch of it, and the last to finish combines them. VECTOR divides `inner`.
#include "reduce.h"

#define COLUMNS (GROUP_SIZE / LANES)

KERNEL reduce_columns(REDUCE_ARGUMENTS) {
  local Result shared[GROUP_SIZE];
  local int flag;
  const int lane = get_local_id(0) / COLUMNS, part = get_group_id(1), parts = get_num_groups(1);
  const long outputs = outer * inner, first = (get_group_id(0) * COLUMNS + get_local_id(0) % COLUMNS) * VECTOR;
  const long stretch = CEIL_DIV(size, parts), end = first < outputs ? min(size, (part + 1) * stretch) : 0;
  x += first / inner * size * inner + first % inner;

  Result results[VECTOR];
  REDUCE_PACKS(results, x, inner, part * stretch + lane, end)
  UNROLL
  for (int e = 0; e < VECTOR; ++e) results[e] = combine_in_group(results[e], shared, lane, LANES, COLUMNS);

  bool finishes = first < outputs;
#if SPLIT
  UNROLL
  for (int e = 0; e < VECTOR; ++e) {
    if (finishes && lane == 0) publish_result(partials, part * outputs + first + e, results[e]);
    results[e] = nothing();
  }
  finishes &= arrives_last(counters + get_group_id(0), parts, &flag);
  for (int p = lane; finishes && p < parts; p += LANES) {
    UNROLL
    for (int e = 0; e < VECTOR; ++e)
      results[e] = combine(results[e], observe_result(partials, p * outputs + first + e));
  }
  UNROLL
  for (int e = 0; e < VECTOR; ++e) results[e] = combine_in_group(results[e], shared, lane, LANES, COLUMNS);
#endif
  UNROLL
  for (int e = 0; e < VECTOR; ++e) {
    if (finishes && lane == 0) store_result(values, positions, first + e, results[e], divisor);
  }
}
