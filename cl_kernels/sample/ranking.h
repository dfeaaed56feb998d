// Puts tokens in the order of their scores, with the lower token first on a tie.
#pragma once
#include "common.h"

// An unsigned number that is ordered as the value is. NaN comes lowest.
INLINE uint key_of(float value) {
  const uint bits = as_uint(value + 0.0f);
  return isnan(value) ? 0 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A rank is a score's key above the inverted token, so the best is the largest, and none is 0.
INLINE ulong rank_of(float score, int token) { return upsample(key_of(score), ~(uint)token); }
INLINE int token_of(ulong rank) { return ~(uint)rank; }

// The first item gets the highest of all items' ranks, and leaves it in shared[0].
INLINE ulong group_best(ulong own, local ulong* shared) {
  shared[get_local_id(0)] = own;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int step = GROUP_SIZE / 2; step > 0; step /= 2) {
    if (get_local_id(0) < step) shared[get_local_id(0)] = own = max(own, shared[get_local_id(0) + step]);
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  return own;
}
