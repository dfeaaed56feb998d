// The delta rule's gated RMSNorm, in place, after a launch in which no work-group had a whole head. A work-group takes
// one head of one row, and changes it if the row's run is of those `kinds`. Constants: those of delta_rule.h.
#include "delta_rule.h"
#include "subgroup.h"

KERNEL delta_rule_norm(DELTA_RULE_ARGUMENTS) {
  local float shared[SUBGROUPS];
  const int row = get_group_id(0), head = get_group_id(1), run = step_row(step, row).run;
  const int width = run >= first_run(step, kinds) && run < end_of_runs(step, kinds) ? VALUE_DIM : 0;
  global float* own = OUTPUT_OF(row);
  float squares = 0.0f;
  for (int i = get_local_id(0); i < width; i += GROUP_SIZE) squares += own[i] * own[i];
  const float factor = norm_factor(group_sum(squares, shared));
  for (int i = get_local_id(0); i < width; i += GROUP_SIZE)
    own[i] = GATED(own[i] * factor * gamma[i], HEAD_OF(z, row)[i]);
}
