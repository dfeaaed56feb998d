// The largest or the mean of each small window, as pool.cl defines them. A work-item takes one output, with all its
// loads in flight at once. Constants: TAPS, and those of pool.cl but for RUN, ADAPTIVE and INDEX_TYPE.
#include "window.h"

#define NEUTRAL (MEAN ? 0 : LOWEST)

KERNEL pool_unrolled(global const STORED(TYPE) * restrict x, global STORED(TYPE) * restrict y, Extent extent,
                     uint planes) {
  const uint index = get_global_id(0), outputs = volume(extent.out), plane = index / outputs;
  if (plane >= planes) return;
  x += (size_t)plane * volume(extent.in);
  const int4 start = place_of(index % outputs, extent.out) * STRIDE - extent.before;
  NUMBER result = NEUTRAL;
  int count = 0;
  UNROLL
  for (int i = 0; i < TAPS; ++i) {
    const int4 tap = start + place_of(i, SIZE) * DILATION;
    const bool exists = is_inside(tap, extent.in);
    const NUMBER value = exists ? LOAD(TYPE, x, index_of(tap, extent.in)) : NEUTRAL;
    const bool wins = !(value <= result) & (result == result);
    result = MEAN ? result + value : wins ? value : result;
    count += exists;
  }
  STORE(TYPE, y, index, MEAN ? result / max(COUNTS_PADDING ? TAPS : count, 1) : result);
}
