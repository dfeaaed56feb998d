// Attention in f32 on every tier, with an online softmax over blocks of BLOCK keys: the score matrix is never stored.
//
// A work-group takes ROWS rows, or with SPLITS (one query, ROWS = GROUP) a share of their keys. For each block it
// scores a key to an item, takes the softmax a row to a sub-group, and weighs the values a vector of ROW_STEP rows to
// an item. On a CPU the work-group is one item and the vectors are wide. Constants: ROWS, ROW_STEP, BLOCK, VECTOR.
#include "attention.h"
#include "vector.h"

#define KEY_VECTORS (HEAD_DIM / VECTOR)
#define VALUE_VECTORS (VALUE_DIM / VECTOR)

KERNEL attention_tiled(ATTENTION_ARGUMENTS) {
  local floatv queries[ROWS][KEY_VECTORS], sums[ROWS][VALUE_VECTORS], weight_vectors[ROWS][BLOCK / VECTOR];
  local float tops[ROWS], totals[ROWS], rescales[ROWS];
  local float(*weights)[BLOCK] = (local float(*)[BLOCK])weight_vectors;
  // Where the block's values lie, and their scales.
  local long value_offsets[BLOCK];
  local float value_scales[BLOCK];
  const int item = get_local_id(0);
  // An idle work-group runs through with nothing to do: PoCL miscompiles barriers that follow a return or lie in a
  // branch.
#ifdef SPLITS
  local int flag;
  const Head h = head_of_sequence(ARGUMENTS_AS_HEAD, step);
  const Split split = share_keys(&h, SPLIT_GRANULE, get_group_id(0));
  const int first_row = 0, last_row = last_row_of(&h), first = split.first, end = split.end;
  const int rows = split.index < split.count ? ROWS : 0;
#ifdef APPENDS
  const int appends = split.index == split.count - 1 && h.keys > 0 ? 2 : 0;
  for (int job = subgroup_index(); job < appends; job += SUBGROUPS) append_row(&h, 0, job);
#endif
#else
  const Head h = head_of_block(ARGUMENTS_AS_HEAD, step, get_group_id(0), ROWS);
  const int first_row = h.first_row, last_row = last_row_of(&h), rows = first_row <= last_row ? ROWS : 0;
  const int first = first_key(&h, first_row), end = rows == 0 ? 0 : end_key(&h, min(first_row + ROWS - 1, last_row));
#endif
#ifdef PAGE_GROUP
  global Cached* all_values = v_cache;
#else
  global Cached* all_values = (global Cached*)v;
#endif

  for (int r = subgroup_index(); r < rows; r += SUBGROUPS) {
    float elements[LANE_ELEMENTS];
    load_query(&h, min(first_row + r, last_row), elements);
    FOR_LANE_ELEMENTS(i, d, HEAD_DIM)((local float*)queries[r])[d] = elements[i] * geometry.scale;
    if (subgroup_lane() == 0) tops[r] = -INFINITY, totals[r] = 0.0f;
  }
  for (int i = item; i < ROWS * VALUE_VECTORS; i += GROUP_SIZE) sums[i / VALUE_VECTORS][i % VALUE_VECTORS] = 0.0f;
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

  for (int block = first; block < end; block += BLOCK) {
    const int keys = min(BLOCK, end - block), vectors = CEIL_DIV(keys, VECTOR);
    for (int j = item; j < vectors * VECTOR; j += GROUP_SIZE) {
      const int key = min(block + j, end - 1);
      const KvRow k_row = key_row(&h, key), v_row = value_row(&h, key);
      value_offsets[j] = v_row.elements - all_values, value_scales[j] = scale_of(v_row);
      floatv products[ROWS];
      UNROLL
      for (int r = 0; r < ROWS; ++r) products[r] = 0.0f;
      for (int i = 0; i < KEY_VECTORS; ++i) {
        const floatv part = ROW_VECTOR(k_row, i * VECTOR);
        UNROLL
        for (int r = 0; r < ROWS; ++r) products[r] += queries[r][i] * part;
      }
      const bool hidden = j >= keys || is_padding(&h, key);
      const float scale = scale_of(k_row);
      UNROLL
      for (int r = 0; r < ROWS; ++r) {
        weights[r][j] =
            hidden ? -INFINITY : masked(&h, min(first_row + r, last_row), key, vector_sum(products[r]) * scale);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int r = subgroup_index(); r < ROWS; r += SUBGROUPS) {
      const float old_top = tops[r];
      floatv largest = old_top, total = 0.0f;
      for (int i = subgroup_lane(); i < vectors; i += SUBGROUP_SIZE) largest = fmax(largest, weight_vectors[r][i]);
      const float top = subgroup_max(vector_max(largest));
      for (int i = subgroup_lane(); i < vectors; i += SUBGROUP_SIZE) {
        total += weight_vectors[r][i] = exp(weight_vectors[r][i] - (top == -INFINITY ? 0.0f : top));
      }
      const float block_total = subgroup_sum(vector_sum(total));
      if (subgroup_lane() == 0) {
        rescales[r] = weight_of(old_top, top);
        totals[r] = totals[r] * rescales[r] + block_total, tops[r] = top;
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int i = item; i < ROWS / ROW_STEP * VALUE_VECTORS; i += GROUP_SIZE) {
      const int row = i / VALUE_VECTORS * ROW_STEP, vector = i % VALUE_VECTORS;
      floatv sum[ROW_STEP];
      UNROLL
      for (int r = 0; r < ROW_STEP; ++r) sum[r] = sums[row + r][vector] * rescales[row + r];
      for (int j = 0; j < keys; ++j) {
        const KvRow v_row = {all_values + value_offsets[j]};
        const floatv value = ROW_VECTOR(v_row, vector * VECTOR) * value_scales[j];
        UNROLL
        for (int r = 0; r < ROW_STEP; ++r) sum[r] += weights[row + r][j] * value;
      }
      UNROLL
      for (int r = 0; r < ROW_STEP; ++r) sums[row + r][vector] = sum[r];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  for (int i = item; i < rows * VALUE_DIM; i += GROUP_SIZE) {
    const int r = i / VALUE_DIM, d = i % VALUE_DIM;
    const float sum = ((local float*)sums[r])[d];
#ifdef SPLITS
    finish_element(&h, partials, split, r, d, sum, tops[r], totals[r]);
#else
    if (first_row + r <= last_row) output_of(&h, first_row + r)[d] = totals[r] == 0.0f ? 0.0f : sum / totals[r];
#endif
  }
#ifdef SPLITS
  if (SPLITS > 1) merge_splits(&h, partials, counters, split.count, SPLITS, &flag);
#endif
}
