// Writes the new keys, normalised and rotated, and the new values into their sequences' pages. A sub-group takes one
// key or one value. Constants: those of attention.h.
#include "attention.h"

KERNEL kv_append(ATTENTION_ARGUMENTS) {
  const int job = get_group_id(0) * SUBGROUPS + subgroup_index();
  const Head h = head_of_block(ARGUMENTS_AS_HEAD, step, job / 2, GROUP);
  if (h.first_row <= last_row_of(&h) && h.keys > 0) append_row(&h, h.first_row / GROUP, job % 2);
}
