// Attention for many queries on a CPU, in f32, with an online softmax over blocks of BLOCK keys.
//
// A work-item is a whole work-group and takes 16 rows. Each is a lane of every vector, so scores, softmax and sums need
// no step across lanes, and keys and values enter as single numbers, TOGETHER at a time.
// Constants: those of attention.h; VECTOR divides HEAD_DIM and VALUE_DIM, which are multiples of TOGETHER.
#include "attention.h"
#include "vector.h"

#define ROWS 16
#define BLOCK 32
#define TOGETHER 4

typedef union {
  float16 all;
  float at[ROWS];
} Rows;

// Rows [first, first + BLOCK) of a cache as f32. Those from `end` on repeat the last.
#define WIDEN_BLOCK(to, row_of, size)                                                                   \
  for (int j = 0; j < BLOCK; ++j) {                                                                     \
    const KvRow row = row_of(&h, min(block + j, end - 1));                                              \
    for (int d = 0; d < size; d += VECTOR) vector_store(ROW_VECTOR(row, d) * scale_of(row), to[j] + d); \
  }

KERNEL attention_vector(ATTENTION_ARGUMENTS) {
  const Head h = head_of_block(ARGUMENTS_AS_HEAD, step, get_group_id(0), ROWS);
  const int first_row = h.first_row, last_row = min(first_row + ROWS - 1, last_row_of(&h));
  if (first_row > last_row) return;
  const int end = end_key(&h, last_row);
  Rows queries[HEAD_DIM], sums[VALUE_DIM], scores[BLOCK], totals = {0.0f};
  float keys[BLOCK][HEAD_DIM], values[BLOCK][VALUE_DIM];
  int row_firsts[ROWS], row_ends[ROWS];
  float16 tops = -INFINITY;
  for (int r = 0; r < ROWS; ++r) {
    const int row = min(first_row + r, last_row);
    float elements[LANE_ELEMENTS];
    load_query(&h, row, elements);
    for (int d = 0; d < HEAD_DIM; ++d) queries[d].at[r] = elements[d] * geometry.scale;
    row_firsts[r] = first_key(&h, row), row_ends[r] = end_key(&h, row);
  }
  for (int d = 0; d < VALUE_DIM; ++d) sums[d].all = 0.0f;

  for (int block = first_key(&h, first_row); block < end; block += BLOCK) {
    WIDEN_BLOCK(keys, key_row, HEAD_DIM)
    WIDEN_BLOCK(values, value_row, VALUE_DIM)
    for (int j = 0; j < BLOCK; j += TOGETHER) {
      float16 products[TOGETHER] = {0.0f};
      for (int d = 0; d < HEAD_DIM; ++d) {
        UNROLL
        for (int i = 0; i < TOGETHER; ++i) products[i] += keys[j + i][d] * queries[d].all;
      }
      UNROLL
      for (int i = 0; i < TOGETHER; ++i) scores[j + i].all = products[i];
    }
#ifdef MASK_TYPE
    for (int r = 0; r < ROWS; ++r) {
      for (int j = 0; j < BLOCK; ++j)
        scores[j].at[r] = masked(&h, min(first_row + r, last_row), block + j, scores[j].at[r]);
    }
#endif

    const float16 old_tops = tops;
    for (int j = 0; j < BLOCK; ++j) {
      const int key = is_padding(&h, min(block + j, end - 1)) ? -1 : block + j;
      scores[j].all = key >= vload16(0, row_firsts) && key < vload16(0, row_ends) ? scores[j].all : -INFINITY;
      tops = scores[j].all > tops ? scores[j].all : tops;
    }
    const float16 base = tops == -INFINITY ? 0.0f : tops, rescale = exp(old_tops - base);
    totals.all *= rescale;
    for (int j = 0; j < BLOCK; ++j) totals.all += scores[j].all = exp(scores[j].all - base);

    for (int d = 0; d < VALUE_DIM; d += TOGETHER) {
      float16 sum[TOGETHER];
      UNROLL
      for (int i = 0; i < TOGETHER; ++i) sum[i] = sums[d + i].all * rescale;
      for (int j = 0; j < BLOCK; ++j) {
        UNROLL
        for (int i = 0; i < TOGETHER; ++i) sum[i] += values[j][d + i] * scores[j].all;
      }
      UNROLL
      for (int i = 0; i < TOGETHER; ++i) sums[d + i].all = sum[i];
    }
  }

  for (int r = 0; first_row + r <= last_row; ++r) {
    global float* to = output_of(&h, first_row + r);
    const float factor = totals.at[r] == 0.0f ? 0.0f : 1.0f / totals.at[r];
    for (int d = 0; d < VALUE_DIM; ++d) to[d] = sums[d].at[r] * factor;
  }
}
