// Bounds a spin-wait: should what it waits for never come, the launch fails instead of holding the device for ever.
#pragma once
#include "common.h"

#define MOST_TRIPS (1 << 24)

// For each failed try of one wait, whose `trips` start at 0. It counts tries and not time, which would also run while
// another process has the device. At a trip to memory each, the limit is some seconds.
INLINE void count_trip(uint* trips) {
#if INLINE_PTX
  if (++*trips == MOST_TRIPS) asm volatile("trap;");
#endif
}
