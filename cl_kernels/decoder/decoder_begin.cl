// Readies a launch of decoder_persistent_mma: it clears the exchange and the clocks, and puts addresses into the list
// of stages (stages.h). There a buffer is given as its number and an offset in bytes.
#include "common.h"

#define NO_BUFFER 0
#define IN_EXCHANGE 1
#define REGION_OUTPUT 2
#define IN_TRACE 3
#define FIRST_ADDRESS 4

KERNEL decoder_begin(global const uint2* list, global const ulong* addresses, global uint4* exchange, global float* y,
                     global ulong* stages, global uint* clocks, int count, int exchange_vectors) {
  const int i = get_global_id(0);
  if (i < exchange_vectors) exchange[i] = 0;
  if (i <= count) clocks[i] = 0;
  if (i >= 16 * count) return;
  const uint2 entry = list[i];
  ulong address = entry.x == IN_EXCHANGE ? (ulong)exchange : entry.x == REGION_OUTPUT ? (ulong)y : 0;
  if (entry.x == IN_TRACE) address = (ulong)clocks;
  if (i % 16 >= 2 && entry.x >= FIRST_ADDRESS) address = addresses[entry.x - FIRST_ADDRESS];
  stages[i] = i % 16 < 2 ? as_ulong(entry) : address + entry.y;
}
