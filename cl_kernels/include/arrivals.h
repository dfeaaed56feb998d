// Counters in global memory that also order what the arriving work-groups wrote.
#pragma once
#include "handover.h"

// Gives the count before this arrival, and takes the counter back to 0 after `last`. What was written before any
// earlier arrival can then be read.
INLINE uint count_arrival(global uint* counter, uint last) {
  uint before;
#if INLINE_PTX
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(last) : "memory");
#else
  device_fence();
  before = atomic_inc(counter);
  if (before == last) publish(counter, 0);
  device_fence();
#endif
  return before;
}

// What was written before the counted arrivals can then be read.
INLINE uint read_arrivals(global uint* counter) {
  uint count;
#if INLINE_PTX
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
#else
  count = observe(counter);
  device_fence();
#endif
  return count;
}
