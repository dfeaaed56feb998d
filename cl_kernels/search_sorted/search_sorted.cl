// For each value, how many of `size` sorted bounds lie below it, by binary search. The walk runs over the dense output;
// its tensors are where the bounds start, and the value. A work-item takes one value.
//
// Constants: BOUND_TYPE, VALUE_TYPE, INDEX_TYPE, FLOATS (whether either of the first two is one), BELOW (< or <=).
#include "walk.h"

#if FLOATS
#define IS_BELOW(a, b) ((float)(a)BELOW(float)(b))
#else
// No one type holds both u64 and i64.
#define IS_BELOW(a, b) (((a) < 0) != ((b) < 0) ? (a) < 0 : (ulong)(a)BELOW(ulong)(b))
#endif

KERNEL search_sorted(global const STORED(BOUND_TYPE) * restrict bounds,
                     global const STORED(VALUE_TYPE) * restrict values, global STORED(INDEX_TYPE) * restrict counts,
                     Walk walk, long size) {
  long at[WALK_TENSORS];
  if (start_run(&walk, get_global_id(0), at) == 0) return;
  long low = 0;
  for (long high = size; low < high;) {
    const long middle = (low + high) / 2;
    if (IS_BELOW(LOAD(BOUND_TYPE, bounds, at[0] + middle), LOAD(VALUE_TYPE, values, at[1]))) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  counts[get_global_id(0)] = low;
}
