// Attention on tensor cores, as attention_walk.h describes it.
#include "attention_walk.h"
#ifdef SPLITS
#include "attention_shares.h"
#endif

KERNEL attention_mma(ATTENTION_ARGUMENTS) {
  local AttentionMemory memory;
  Walk walk;
#ifdef SPLITS
  local int flag;
  Head h = ARGUMENTS_AS_HEAD;
  Split split;
  if (!find_share(&h, step, TILE_STRIDE, &split)) return;
  walk.group_row = walk.warp_row = 0, walk.first = split.first + 16 * subgroup_index(), walk.end = split.end;
#else
  // The last rows see the most keys, so they start first.
  const Head h = head_of_block(ARGUMENTS_AS_HEAD, step, get_num_groups(0) - 1 - get_group_id(0), QUERY_ROWS);
  walk.group_row = h.first_row, walk.warp_row = 16 * subgroup_index();
  const int row = walk.group_row + walk.warp_row, last_row = last_row_of(&h);
  if (walk.group_row > last_row) return;
  walk.first = first_tile(&h, min(row, last_row));
  walk.end = row > last_row ? 0 : end_key(&h, min(row + 15, last_row));
#endif

  load_first_tile(&h, &walk, true);
  stage_queries(&h, &walk, &memory);
  walk_keys(&h, &walk, &memory);

#ifdef SPLITS
  barrier(CLK_LOCAL_MEM_FENCE);
  KEEP_LOOP
  for (int i = 4 * get_local_id(0); i < GROUP * D; i += 4 * GROUP_SIZE) {
    const Combined all = combine_warps(&memory, i / D, i % D / 4);
    const float sums[4] = {all.sum.x, all.sum.y, all.sum.z, all.sum.w};
    UNROLL
    for (int j = 0; j < 4; ++j) finish_element(&h, partials, split, i / D, i % D + j, sums[j], all.top, all.total);
  }
  if (SPLITS > 1 && split.count > 1) merge_splits(&h, partials, counters, split.count, split.count, &flag);
#endif
}
