// Copies elements of ELEMENT between two strided views: walk tensor 0 is the target, 1 the source. It serves
// transposes, slices, broadcasts, tiles and concatenations.
#include "walk.h"

KERNEL strided_copy(global const ELEMENT* restrict from, global ELEMENT* restrict to, Walk walk) {
  long at[WALK_TENSORS];
  const int run = start_run(&walk, get_global_id(0), at);
  if (RUN > 1 && walk.stride[0][0] == 1 && walk.stride[1][0] == 1) {
    for (int i = 0; i < run; ++i) to[at[0] + i] = from[at[1] + i];
  } else {
    for (int i = 0; i < run; ++i) to[at[0] + i * walk.stride[0][0]] = from[at[1] + i * walk.stride[1][0]];
  }
}
