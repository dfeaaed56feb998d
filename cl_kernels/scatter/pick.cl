// Reads the elements that indices name; one that is out of range gives 0. A work-item takes one element.
// Constants: TYPE, and those of indexed.h.
#include "indexed.h"

KERNEL pick(global const STORED(INDEX_TYPE) * restrict indices, global const STORED(TYPE) * restrict data,
            global STORED(TYPE) * restrict output, Walk walk, long8 sizes, long8 strides, ulong items) {
  long at[WALK_TENSORS];
  if (get_global_id(0) >= items) return;
  start_run(&walk, get_global_id(0), at);
  const bool valid = follow_indices(indices, sizes, strides, at);
  output[at[2]] = valid ? data[at[0]] : 0;
}
