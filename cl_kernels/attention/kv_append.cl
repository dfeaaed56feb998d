// Writes the new keys, normalised and rotated, and the new values behind the cache's `past` rows. A sub-group takes
// one key or one value. Constants: those of attention.h.
#include "attention.h"

KERNEL kv_append(ATTENTION_ARGUMENTS) {
  const Head h = THIS_HEAD;
  const int job = get_group_id(0) * SUBGROUPS + subgroup_index();
  if (job < 2 * geometry.queries) append_row(&h, job / 2, job % 2);
}
