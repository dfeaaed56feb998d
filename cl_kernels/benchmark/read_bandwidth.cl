// Reads a buffer as fast as the device can, to measure the ceiling. A work-item reads LOADS vectors of 16 bytes.
#include "common.h"

KERNEL read_bandwidth(global const uint4* restrict data, global uint* result) {
  const size_t first = get_group_id(0) * GROUP_SIZE * LOADS + get_local_id(0);
  uint4 bits = 0;
  _Pragma("unroll 8") for (int i = 0; i < LOADS; ++i) bits ^= data[first + i * GROUP_SIZE];
  // The compiler cannot know that this is all but never true, so the loads stay.
  if ((bits.x ^ bits.y ^ bits.z ^ bits.w) == 0x12345678u) *result = 1;
}
