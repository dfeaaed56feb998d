// Makes fc_tiled_wgmma's operand in a launch of its own, as fc_wgmma_operand.h describes. A work-group takes one row.
#include "fc_wgmma_operand.h"

KERNEL fc_tiled_wgmma_operand(global const float* restrict x, global const float* restrict gamma, global uint4* blocks,
                              global float* factors, global float* totals) {
  local float2 shared[SUBGROUPS];
  const Operand operand = {blocks, factors, totals};
  prepare_row(x, gamma, operand, get_group_id(0), shared);
}
