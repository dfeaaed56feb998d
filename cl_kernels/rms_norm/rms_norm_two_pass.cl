// RMSNorm for rows of any width: a work-group takes one row and reads it twice. With a work-group of one item and no
// vectors this is the reference kernel. Constants: those of rms_norm.h.
#include "rms_norm.h"

KERNEL rms_norm_two_pass(RMS_NORM_ARGUMENTS) {
  local float shared[SUBGROUPS];
  MOVE_TO_ROW(get_group_id(0));
  const Summands row = SUMMANDS(shared);
  floatv squares = 0.0f;
  for (int i = get_local_id(0); i < VECTORS; i += GROUP_SIZE) {
    const floatv s = load_sum(row, i);
    squares += s * s;
  }
  const float factor = norm_factor(group_sum(vector_sum(squares), shared), EPSILON);
  for (int i = get_local_id(0); i < VECTORS; i += GROUP_SIZE) {
    store_results(LOAD_VECTOR(WEIGHT_TYPE, weight + i * VECTOR), residual, y, sum, i, load_sum(row, i), factor);
  }
}
