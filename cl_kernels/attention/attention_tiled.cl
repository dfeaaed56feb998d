// The kernel attention_tiled on a CPU: f32, with an online softmax over blocks of BLOCK keys.
//
// A work-item is a whole work-group, and its vectors run along a head's elements. It takes ROWS rows, or with SPLITS
// (one query, ROWS = GROUP) a share of their keys. Constants: ROWS, BLOCK, VECTOR, SPLIT_GRANULE, and those of
// attention.h.
#include "attention.h"
#include "vector.h"

#define KEY_VECTORS (HEAD_DIM / VECTOR)
#define VALUE_VECTORS (VALUE_DIM / VECTOR)

KERNEL attention_tiled(ATTENTION_ARGUMENTS) {
  local floatv queries[ROWS][KEY_VECTORS], sums[ROWS][VALUE_VECTORS], weight_vectors[ROWS][BLOCK / VECTOR];
  local float(*weights)[BLOCK] = (local float(*)[BLOCK])weight_vectors;
  float tops[ROWS], totals[ROWS], rescales[ROWS];
  // An idle work-group runs through with nothing to do: PoCL miscompiles barriers that follow a return.
#ifdef SPLITS
  local int flag;
  const Head h = head_of_sequence(ARGUMENTS_AS_HEAD, step);
  const Split split = share_keys(&h, SPLIT_GRANULE, get_group_id(0));
  const int first_row = 0, last_row = last_row_of(&h), first = split.first, end = split.end;
  const int rows = split.index < split.count ? ROWS : 0;
#ifdef APPENDS
  const int appends = split.index == split.count - 1 && h.keys > 0 ? 2 : 0;
  for (int job = 0; job < appends; ++job) append_row(&h, 0, job);
#endif
#else
  const Head h = head_of_block(ARGUMENTS_AS_HEAD, step, get_group_id(0), ROWS);
  const int first_row = h.first_row, last_row = last_row_of(&h), rows = first_row <= last_row ? ROWS : 0;
  const int first = first_key(&h, first_row), end = rows == 0 ? 0 : end_key(&h, min(first_row + ROWS - 1, last_row));
#endif

  for (int r = 0; r < rows; ++r) {
    float elements[LANE_ELEMENTS];
    load_query(&h, min(first_row + r, last_row), elements);
    for (int d = 0; d < HEAD_DIM; ++d) ((local float*)queries[r])[d] = elements[d] * geometry.scale;
    for (int i = 0; i < VALUE_VECTORS; ++i) sums[r][i] = 0.0f;
    tops[r] = -INFINITY, totals[r] = 0.0f;
  }

  for (int block = first; block < end; block += BLOCK) {
    const int keys = min(BLOCK, end - block), vectors = CEIL_DIV(keys, VECTOR);
    KvRow value_rows[BLOCK];
    float value_scales[BLOCK];
    for (int j = 0; j < vectors * VECTOR; ++j) {
      const int key = min(block + j, end - 1);
      const KvRow k_row = key_row(&h, key);
      value_rows[j] = value_row(&h, key), value_scales[j] = scale_of(value_rows[j]);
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

    for (int r = 0; r < ROWS; ++r) {
      floatv largest = tops[r], total = 0.0f;
      for (int i = 0; i < vectors; ++i) largest = fmax(largest, weight_vectors[r][i]);
      const float top = vector_max(largest);
      for (int i = 0; i < vectors; ++i)
        total += weight_vectors[r][i] = exp(weight_vectors[r][i] - (top == -INFINITY ? 0.0f : top));
      rescales[r] = weight_of(tops[r], top);
      totals[r] = totals[r] * rescales[r] + vector_sum(total), tops[r] = top;
    }

    for (int i = 0; i < VALUE_VECTORS; ++i) {
      floatv sum[ROWS];
      UNROLL
      for (int r = 0; r < ROWS; ++r) sum[r] = sums[r][i] * rescales[r];
      for (int j = 0; j < keys; ++j) {
        const floatv value = ROW_VECTOR(value_rows[j], i * VECTOR) * value_scales[j];
        UNROLL
        for (int r = 0; r < ROWS; ++r) sum[r] += weights[r][j] * value;
      }
      UNROLL
      for (int r = 0; r < ROWS; ++r) sums[r][i] = sum[r];
    }
  }

  for (int i = 0; i < rows * VALUE_DIM; ++i) {
    const int r = i / VALUE_DIM, d = i % VALUE_DIM;
    const float sum = ((local float*)sums[r])[d];
#ifdef SPLITS
    finish_element(&h, partials, split, r, d, sum, tops[r], totals[r]);
#else
    if (first_row + r <= last_row) store_element(&h, first_row + r, d, sum, tops[r], totals[r]);
#endif
  }
#ifdef SPLITS
  if (SPLITS > 1) merge_splits(&h, partials, counters, split.count, get_num_groups(0), &flag);
#endif
}
