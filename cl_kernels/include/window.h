// A window that slides over up to three axes, for convolution and pooling. In a vector, x is the innermost axis and w
// is unused. Constants: SIZE, STRIDE and DILATION, as int4.
#pragma once
#include "common.h"

// The sizes of the input and of the output, and the padding before the input.
typedef struct {
  int4 in, out, before;
} Extent;

INLINE int volume(int4 size) { return size.x * size.y * size.z; }
INLINE int4 place_of(int index, int4 size) {
  return (int4)(index % size.x, index / size.x % size.y, index / size.x / size.y, 0);
}
INLINE int index_of(int4 place, int4 size) { return (place.z * size.y + place.y) * size.x + place.x; }
INLINE bool is_inside(int4 place, int4 size) {
  return ((uint)place.x < size.x) & ((uint)place.y < size.y) & ((uint)place.z < size.z);
}
