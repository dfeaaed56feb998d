// Fills a buffer with pseudo-random words, which no memory system can compress.
#include "common.h"

KERNEL fill_random(global uint* data, ulong count) {
  if (get_global_id(0) >= count) return;
  uint x = (uint)get_global_id(0) * 0x9e3779b9u;
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  data[get_global_id(0)] = x ^ x >> 16;
}
