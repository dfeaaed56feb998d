// Copies `bytes` bytes from the start of one buffer to the start of another, 16 to a work-item. One of them is pinned
// host memory: a kernel does not queue behind a large transfer, as the copy engine would make it.
#include "common.h"

KERNEL copy_bytes(global const uchar* restrict from, global uchar* restrict to, ulong bytes) {
  const size_t first = get_global_id(0) * 16;
  if (first + 16 <= bytes) {
    *(global uint4*)(to + first) = *(global const uint4*)(from + first);
  } else {
    for (size_t i = first; i < bytes; ++i) to[i] = from[i];
  }
}
