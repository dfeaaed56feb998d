// Writes updates over a copy of the data, at places that indices name; one that is out of range is skipped.
// Constants: TYPE, COMBINE(a, b) if updates accumulate, and those of indexed.h.
//
// Accumulating updates may meet in one place, so then a single work-item applies all `items` in order.
#include "indexed.h"

KERNEL scatter(global const STORED(INDEX_TYPE) * restrict indices, global const STORED(TYPE) * restrict updates,
               global STORED(TYPE) * output, Walk walk, long8 sizes, long8 strides, ulong items) {
  for (ulong item = get_global_id(0); item < items; item += get_global_size(0)) {
    long at[WALK_TENSORS];
    start_run(&walk, item, at);
    if (!follow_indices(indices, sizes, strides, at)) continue;
#ifdef COMBINE
    STORE(TYPE, output, at[0], COMBINE(LOAD(TYPE, output, at[0]), LOAD(TYPE, updates, at[2])));
#else
    output[at[0]] = updates[at[2]];
#endif
  }
}
