// The k extremes along the middle axis of [outer][size][inner], by counting: a work-item takes one element, counts
// those that come before it, and stores it at that rank if it is below k. This is the reference, and the quickest for
// short lines. With `sources` the elements carry those positions; with BY_POSITION they are ranked by them alone.
// Constants: those of reduce.h.
#include "reduce.h"

KERNEL top_k_ranks(global const STORED(TYPE) * restrict x, global const STORED(INDEX_TYPE) * restrict sources,
                   global STORED(TYPE) * restrict values, global STORED(INDEX_TYPE) * restrict positions, long outer,
                   long size, long inner, long k) {
  const long i = get_global_id(0), line = i / inner / size, own = i / inner % size, first = i - own * inner;
  if (line >= outer) return;
  const NUMBER value = LOAD(TYPE, x, i);
  long rank = 0;
  for (long j = 0; j < size && rank < k; ++j) {
#ifdef BY_POSITION
    rank += sources[first + j * inner] < sources[i];
#else
    const NUMBER other = LOAD(TYPE, x, first + j * inner);
    rank += beats(other, value) || (j < own && !beats(value, other));
#endif
  }
  if (rank >= k) return;
  const long to = (line * k + rank) * inner + i % inner;
  if (values) values[to] = x[i];
  positions[to] = sources ? sources[i] : own;
}
