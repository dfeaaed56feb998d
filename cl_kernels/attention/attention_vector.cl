// Attention for many queries on a CPU, in f32, with an online softmax over blocks of BLOCK keys.
//
// A work-item is a whole work-group and takes ROWS rows, 16 or 32. Each is a lane of a vector, so scores, softmax and
// sums need no step across lanes, and keys and values enter as single numbers, TOGETHER at a time. Constants: those of
// attention.h, ROWS, and VECTOR and TOGETHER, which divide HEAD_DIM and VALUE_DIM.
#include "attention.h"
#include "vector.h"

#define PARTS (ROWS / 16)
#define FOR_PARTS \
  UNROLL          \
  for (int p = 0; p < PARTS; ++p)
#define BLOCK 32

typedef union {
  float16 part[PARTS];
  float at[ROWS];
} Rows;

// Rows [first, first + BLOCK) of a cache as f32. Those from `end` on repeat the last.
#define WIDEN_BLOCK(to, row_of, size)                                                          \
  for (int j = 0; j < BLOCK; ++j) {                                                            \
    const KvRow row = row_of(&h, min(block + j, end - 1));                                     \
    const float scale = scale_of(row);                                                         \
    for (int d = 0; d < size; d += VECTOR) *(floatv*)(to[j] + d) = ROW_VECTOR(row, d) * scale; \
  }

KERNEL attention_vector(ATTENTION_ARGUMENTS) {
  const Head h = head_of_block(ARGUMENTS_AS_HEAD, step, get_group_id(0), ROWS);
  const int first_row = h.first_row, last_row = min(first_row + ROWS - 1, last_row_of(&h));
  if (first_row > last_row) return;
  const int end = end_key(&h, last_row);
  Rows queries[HEAD_DIM], sums[VALUE_DIM], scores[BLOCK], totals, tops, rescale;
  __attribute__((aligned(64))) float keys[BLOCK][HEAD_DIM], values[BLOCK][VALUE_DIM];
  int row_firsts[ROWS], row_ends[ROWS];
  FOR_PARTS totals.part[p] = 0.0f, tops.part[p] = -INFINITY;
  for (int r = 0; r < ROWS; ++r) {
    const int row = min(first_row + r, last_row);
    float elements[LANE_ELEMENTS];
    load_query(&h, row, elements);
    for (int d = 0; d < HEAD_DIM; ++d) queries[d].at[r] = elements[d] * geometry.scale;
    row_firsts[r] = first_key(&h, row), row_ends[r] = end_key(&h, row);
  }
  for (int d = 0; d < VALUE_DIM; ++d) FOR_PARTS sums[d].part[p] = 0.0f;

  for (int block = first_key(&h, first_row); block < end; block += BLOCK) {
    WIDEN_BLOCK(keys, key_row, HEAD_DIM)
    WIDEN_BLOCK(values, value_row, VALUE_DIM)
    for (int j = 0; j < BLOCK; j += TOGETHER) {
      float16 products[TOGETHER][PARTS] = {{0.0f}};
      for (int d = 0; d < HEAD_DIM; ++d) {
        UNROLL
        for (int i = 0; i < TOGETHER; ++i) FOR_PARTS products[i][p] += keys[j + i][d] * queries[d].part[p];
      }
      UNROLL
      for (int i = 0; i < TOGETHER; ++i) FOR_PARTS scores[j + i].part[p] = products[i][p];
    }
#ifdef MASK_TYPE
    for (int r = 0; r < ROWS; ++r) {
      for (int j = 0; j < BLOCK; ++j)
        scores[j].at[r] = masked(&h, min(first_row + r, last_row), block + j, scores[j].at[r]);
    }
#elif defined(SOFT_CAP)
    for (int j = 0; j < BLOCK; ++j) FOR_PARTS scores[j].part[p] = CAPPED(scores[j].part[p]);
#endif

    for (int p = 0; p < PARTS; ++p) {
      float16 top = tops.part[p], total = 0.0f;
      for (int j = 0; j < BLOCK; ++j) {
        const int key = is_padding(&h, min(block + j, end - 1)) ? -1 : block + j;
        const float16 score =
            key >= vload16(p, row_firsts) && key < vload16(p, row_ends) ? scores[j].part[p] : -INFINITY;
        scores[j].part[p] = score, top = score > top ? score : top;
      }
      const float16 base = top == -INFINITY ? 0.0f : top;
      for (int j = 0; j < BLOCK; ++j) total += scores[j].part[p] = exp(scores[j].part[p] - base);
      rescale.part[p] = exp(tops.part[p] - base);
      totals.part[p] = totals.part[p] * rescale.part[p] + total, tops.part[p] = top;
    }

    for (int d = 0; d < VALUE_DIM; d += TOGETHER) {
      float16 sum[TOGETHER][PARTS];
      UNROLL
      for (int i = 0; i < TOGETHER; ++i) FOR_PARTS sum[i][p] = sums[d + i].part[p] * rescale.part[p];
      for (int j = 0; j < BLOCK; ++j) {
        UNROLL
        for (int i = 0; i < TOGETHER; ++i) FOR_PARTS sum[i][p] += values[j][d + i] * scores[j].part[p];
      }
      UNROLL
      for (int i = 0; i < TOGETHER; ++i) FOR_PARTS sums[d + i].part[p] = sum[i][p];
    }
  }

  for (int r = 0; first_row + r <= last_row; ++r) {
    global float* to = output_of(&h, first_row + r);
    const float total = final_total(&h, first_row + r, tops.at[r], totals.at[r]);
    const float factor = total == 0.0f ? 0.0f : 1.0f / total;
    for (int d = 0; d < VALUE_DIM; ++d) to[d] = sums[d].at[r] * factor * gate_of(&h, first_row + r, d);
  }
}
