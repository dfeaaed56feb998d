// The largest or the mean of each window of `planes` planes. A work-item takes up to RUN outputs of one line.
//
// With ADAPTIVE the windows are those that cut the input into as many parts as there are outputs, and RUN is 1. A mean
// divides by the inputs in the window, or with COUNTS_PADDING by its whole size. With INDEX_TYPE, the largest's
// position in the whole input, modulo `period`, goes to `indices`. Further constants: TYPE, NUMBER, LOWEST, MEAN, and
// those of window.h.
#include "window.h"

#ifndef INDEX_TYPE
#define NO_INDICES
#define INDEX_TYPE i32
#endif

// Of `count` places from `start` on, `step` apart, those [first, end) that lie in [0, size).
INLINE int2 steps_within(int start, int count, int step, int size) {
  return (int2)(CEIL_DIV(max(-start, 0), step), min(count, CEIL_DIV(max(size - start, 0), step)));
}

KERNEL pool(global const STORED(TYPE) * restrict x, global STORED(TYPE) * restrict y,
            global STORED(INDEX_TYPE) * restrict indices, Extent extent, long planes, long period) {
  const int runs = CEIL_DIV(extent.out.x, RUN), lines = extent.out.y * extent.out.z;
  const size_t line = get_global_id(0) / runs, plane = line / lines;
  if (plane >= planes) return;
  x += plane * volume(extent.in);
  const int4 to = place_of(line % lines * extent.out.x + get_global_id(0) % runs * RUN, extent.out);
  const int run = min(RUN, extent.out.x - to.x);
#if ADAPTIVE
  const long4 in = convert_long4(extent.in), out = convert_long4(extent.out);
  const int4 start = convert_int4(convert_long4(to) * in / out),
             size = convert_int4(CEIL_DIV(convert_long4(to + 1) * in, out)) - start;
#else
  const int4 start = to * STRIDE - extent.before, size = SIZE;
#endif
  const int2 down = steps_within(start.y, size.y, DILATION.y, extent.in.y),
             deep = steps_within(start.z, size.z, DILATION.z, extent.in.z);

  NUMBER results[RUN];
  int best[RUN], counts[RUN];
  for (int r = 0; r < run; ++r) results[r] = MEAN ? 0 : LOWEST, best[r] = -1, counts[r] = 0;
  // One tap at a time for the whole run, which a CPU does in vectors.
  for (int k = deep.x; k < deep.y; ++k) {
    for (int j = down.x; j < down.y; ++j) {
      for (int i = 0; i < size.x; ++i) {
        const int4 tap = start + (int4)(i, j, k, 0) * DILATION;
        const int2 outputs = steps_within(tap.x, run, STRIDE.x, extent.in.x);
        for (int r = outputs.x, at = index_of(tap, extent.in) + r * STRIDE.x; r < outputs.y; ++r, at += STRIDE.x) {
          const NUMBER value = LOAD(TYPE, x, at), old = results[r];
          const bool wins = !(value <= old) & (old == old);
          results[r] = MEAN ? old + value : wins ? value : old;
          if (MEAN) ++counts[r];
#ifndef NO_INDICES
          if (wins || best[r] < 0) best[r] = at;
#endif
        }
      }
    }
  }

  for (int r = 0; r < run; ++r) {
    STORE(TYPE, y, line * extent.out.x + to.x + r,
          MEAN ? results[r] / max(COUNTS_PADDING ? volume(size) : counts[r], 1) : results[r]);
#ifndef NO_INDICES
    indices[line * extent.out.x + to.x + r] = (plane * volume(extent.in) + max(best[r], 0)) % period;
#endif
  }
}
