// Makes all that expert_wgmma needs, in one launch. The first `parts` work-groups sort the rows (expert_sort.h), and
// each of the others turns one input row into f16 (fc_wgmma_operand.h), once for all its experts.
#include "expert_sort.h"
#include "fc_wgmma_operand.h"

KERNEL expert_wgmma_operand(global const float* restrict x, global const float* restrict gamma, global uint4* blocks,
                            global float* factors, global float* totals, SORT_ARGUMENTS) {
  local SortSpace space;
  local float2 shared[SUBGROUPS];
  const Operand operand = {blocks, factors, totals};
  if (get_group_id(0) < parts) {
    sort_rows(experts, sorted, rows, most_tiles, parts, get_group_id(0), &space);
  } else {
    prepare_row(x, gamma, operand, get_group_id(0) - parts, shared);
  }
}
