// The k extremes along the middle axis of [outer][size][inner], for long lines: k rounds of a tree, each won by the
// best element not yet taken. An item keeps the best of its own elements and looks again only after it wins.
//
// A work-group takes one of the stretches of a line (second dimension), each at least k long, and stores its k winners
// in [outer][stretch][k][inner]. With `sources` the elements carry those positions. Constants: those of reduce.h.
#include "reduce.h"

// The best of this item's elements that come after `taken`.
INLINE Result next_best(global const STORED(TYPE) * x, long first, long end, long inner, Result taken) {
  Result best = nothing();
  for (long j = first + get_local_id(0); j < end; j += GROUP_SIZE) {
    const Result element = result_of(LOAD(TYPE, x, j * inner), j);
    if (taken.position < 0 || combine(element, taken).position != j) best = combine(best, element);
  }
  return best;
}

KERNEL top_k_rounds(global const STORED(TYPE) * restrict x, global const STORED(INDEX_TYPE) * restrict sources,
                    global STORED(TYPE) * restrict values, global STORED(INDEX_TYPE) * restrict positions, long outer,
                    long size, long inner, long k) {
  local Result shared[GROUP_SIZE];
  local long winner;
  const long line = get_group_id(0) / inner, column = get_group_id(0) % inner, start = line * size * inner + column;
  const long part = get_group_id(1), parts = get_num_groups(1), first = part * size / parts,
             end = (part + 1) * size / parts;
  Result own = next_best(x + start, first, end, inner, result_of(0, -1));
  for (long round = 0; round < k; ++round) {
    const Result best = combine_in_group(own, shared, get_local_id(0), GROUP_SIZE, 1);
    if (get_local_id(0) == 0) {
      const long from = start + best.position * inner, to = ((line * parts + part) * k + round) * inner + column;
      if (values) values[to] = x[from];
      positions[to] = sources ? sources[from] : best.position;
      winner = best.position;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (own.position == winner) own = next_best(x + start, first, end, inner, own);
  }
}
