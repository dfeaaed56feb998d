// RMSNorm that reads each input once: a work-group takes one row and holds it in private memory, which on a GPU is
// registers, between the sum and the scaling. Constants: those of rms_norm.h.
#include "rms_norm.h"

#define HELD CEIL_DIV(VECTORS, GROUP_SIZE)
#if HELD <= 16
#define UNROLL_HELD UNROLL
#else
#define UNROLL_HELD
#endif

KERNEL rms_norm_one_pass(RMS_NORM_ARGUMENTS) {
  local float shared[SUBGROUPS];
  MOVE_TO_ROW(get_group_id(0));
  const Summands row = SUMMANDS(shared);
  floatv held[HELD], squares = 0.0f;
  UNROLL_HELD
  for (int j = 0; j < HELD; ++j) {
    const int i = j * GROUP_SIZE + get_local_id(0);
    held[j] = VECTORS % GROUP_SIZE == 0 || i < VECTORS ? load_sum(row, i) : 0.0f;
    squares += held[j] * held[j];
  }
  // These arrive while the work-group adds up.
  STORED_VECTOR(WEIGHT_TYPE) weights[HELD];
  UNROLL_HELD
  for (int j = 0; j < HELD; ++j)
    weights[j] =
        ((global const STORED_VECTOR(WEIGHT_TYPE)*)weight)[min((int)(j * GROUP_SIZE + get_local_id(0)), VECTORS - 1)];
  const float factor = norm_factor(group_sum(vector_sum(squares), shared), EPSILON);
  UNROLL_HELD
  for (int j = 0; j < HELD; ++j) {
    const int i = j * GROUP_SIZE + get_local_id(0);
    if (VECTORS % GROUP_SIZE == 0 || i < VECTORS)
      store_results(WIDEN_VECTOR(WEIGHT_TYPE, weights[j]), residual, y, sum, i, held[j], factor);
  }
}
