// Finds the element that DEPTH indices name. Walk tensor 0 is the place before the indices are added, 1 the first of
// the indices, and 2 the element's place on the other side. Index d counts from the end if negative, and moves the
// place by strides[d]. Constants: INDEX_TYPE, DEPTH.
#pragma once
#include "walk.h"

// False if an index is out of range.
INLINE bool follow_indices(global const STORED(INDEX_TYPE) * indices, long8 sizes, long8 strides,
                           long at[WALK_TENSORS]) {
  long size[8], stride[8];
  vstore8(sizes, 0, size);
  vstore8(strides, 0, stride);
  bool valid = true;
  UNROLL
  for (int d = 0; d < DEPTH; ++d) {
    long index = indices[at[1] + d];
    if (index < 0) index += size[d];
    valid = valid && index >= 0 && index < size[d];
    if (valid) at[0] += index * stride[d];
  }
  return valid;
}
