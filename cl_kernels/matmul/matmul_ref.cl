// The reference product of two batches of matrices. The walk runs over the output, columns first; its tensors are
// where the row of `a` and the column of `b` start. A work-item sums one element. Constants: TYPE, NUMBER.
#include "walk.h"

KERNEL matmul_ref(global const STORED(TYPE) * restrict a, global const STORED(TYPE) * restrict b,
                  global STORED(TYPE) * restrict output, Walk walk, long depth, long a_step, long b_step) {
  long at[WALK_TENSORS];
  if (start_run(&walk, get_global_id(0), at) == 0) return;
  NUMBER sum = 0;
  for (long k = 0; k < depth; ++k) sum += (NUMBER)LOAD(TYPE, a, at[0] + k * a_step) * LOAD(TYPE, b, at[1] + k * b_step);
  STORE(TYPE, output, get_global_id(0), sum);
}
