// One pass of a stable merge sort along the middle axis of [outer][size][inner], for the k extremes with a large k.
//
// A line consists of sorted runs that start `width` apart, of which only the first k elements count. Each pair of runs
// becomes one, in [outer][new_size][inner]. A work-item makes up to RUN of its elements, and finds where they start in
// the two runs by binary search (merge path). With `sources` the elements carry those positions; with BY_POSITION they
// are ordered by them alone. Constants: RUN, and those of reduce.h.
#include "reduce.h"

// Whether the element at `a`, in the second run, goes before the one at `b`, in the first.
#ifdef BY_POSITION
#define OVERTAKES(a, b) (sources[a] < sources[b])
#else
#define OVERTAKES(a, b) beats(LOAD(TYPE, x, a), LOAD(TYPE, x, b))
#endif
#define AT(position) ((line * size + (position)) * inner + column)

KERNEL top_k_merge(global const STORED(TYPE) * restrict x, global const STORED(INDEX_TYPE) * restrict sources,
                   global STORED(TYPE) * restrict values, global STORED(INDEX_TYPE) * restrict positions, long outer,
                   long size, long inner, long k, long width, long new_size) {
  const long pieces = CEIL_DIV(min(2 * width, k), RUN), pairs = CEIL_DIV(size, 2 * width);
  const long column = get_global_id(0) % inner, item = get_global_id(0) / inner, line = item / pieces / pairs;
  const long left = item / pieces % pairs * 2 * width, right = left + width, first = item % pieces * RUN;
  const long lefts = min(min(width, k), size - left), rights = clamp(size - right, 0L, min(width, k));
  const long end = min(min(first + RUN, k), lefts + rights);
  if (line >= outer || first >= end) return;

  // How many of the merged run's elements before `first` come from the left.
  long taken = max(first - rights, 0L);
  for (long most = min(first, lefts); taken < most;) {
    const long middle = (taken + most) / 2;
    if (OVERTAKES(AT(right + first - middle - 1), AT(left + middle))) {
      most = middle;
    } else {
      taken = middle + 1;
    }
  }
  for (long i = first; i < end; ++i) {
    const long other = i - taken;
    const bool from_right = taken == lefts || (other < rights && OVERTAKES(AT(right + other), AT(left + taken)));
    const long from = from_right ? right + other : left + taken++;
    const long to = (line * new_size + left + i) * inner + column;
    if (values) values[to] = x[AT(from)];
    positions[to] = sources ? sources[AT(from)] : from;
  }
}
