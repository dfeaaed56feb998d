// Running sums along the middle axis of [outer][size][inner], from the end with REVERSE, and with EXCLUSIVE each
// without its own element. A work-item takes one line. Constants: TYPE, NUMBER.
#include "common.h"

KERNEL cumulative_sum(global const STORED(TYPE) * restrict x, global STORED(TYPE) * restrict y, long outer, long size,
                      long inner) {
  const long line = get_global_id(0);
  if (line >= outer * inner) return;
  NUMBER sum = 0;
  for (long i = 0; i < size; ++i) {
    const long at = (line / inner * size + (REVERSE ? size - 1 - i : i)) * inner + line % inner;
    const NUMBER before = sum;
    sum += LOAD(TYPE, x, at);
    STORE(TYPE, y, at, EXCLUSIVE ? before : sum);
  }
}
