// Raises the lowest key that is kept to that of min-p.
#include "sample.h"

KERNEL sample_min_p(SAMPLE_ARGUMENTS) {
  local float shared[SUBGROUPS];
  BEGIN_DRAW;
  float top = -INFINITY;
  FOR_TOKENS(token) {
    if (settings.min_p_gap == -INFINITY) break;
    top = fmax(top, adjusted(row, settings, token));
  }
  top = group_max(top, shared);
  // The key rises with the top, so the highest of the work-groups' keys is the row's.
  if (get_local_id(0) == 0) atomic_max(&state->lowest_kept, min_p_key(settings, top));
}
