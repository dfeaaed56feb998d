// Leaves each work-group's highest logit for sample_shortlist.
#include "sample.h"

KERNEL sample_tops(SAMPLE_ARGUMENTS) {
  local float shared[SUBGROUPS];
  BEGIN_DRAW;
  float top = -INFINITY;
  FOR_SCATTERED_TOKENS(token) top = fmax(top, adjusted(row, settings, token));
  top = group_max(top, shared);
  if (get_local_id(0) == 0) state->partials[get_group_id(0)] = as_uint(top);
}
