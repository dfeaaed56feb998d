// Attention for prompts on Intel's matrix units: FlashAttention over blocks of BLOCK keys of an f16 or u8 cache.
//
// Both products are transposed, S' = K * Q' and O' = V' * P', so that a lane holds one row throughout. The online
// softmax then needs no step across lanes, and the scores become the second product's B operand where they are. A
// work-group takes GROUP_SIZE rows and PART elements of their values. It stages the queries and each block in local
// memory, as fragments. Constants: PART, and those of attention.h.
#define VECTOR 8
#include "attention.h"
#include "vector.h"
#include "xmx.h"

#define BLOCK 32
#define STEPS (HEAD_DIM / 16)
#define PARTS (VALUE_DIM / PART)

// Elements d to d + 7 as f16, which holds a u8 code exactly.
INLINE ushort8 load_eight(KvRow row, int d) {
#if KV_BYTES == 2
  return *(global const ushort8*)(row.elements + d);
#else
  return as_ushort8(convert_half8(ROW_VECTOR(row, d)));
#endif
}

typedef struct {
  ushort8 keys[BLOCK / 8][STEPS][8][2];
  uint values[BLOCK / 16][PART][8];
  // The scale is negative for a key that no row sees.
  float key_scales[BLOCK], value_scales[BLOCK];
} Block;

// Keys from `end` on repeat the last, since the rest of a page may hold anything.
INLINE void stage_block(const Head* h, int first, int end, int first_d, local Block* block) {
  for (int i = get_local_id(0); i < BLOCK * 2 * STEPS; i += GROUP_SIZE) {
    const int j = i / (2 * STEPS), eighth = i % (2 * STEPS);
    block->keys[j / 8][eighth / 2][j % 8][eighth % 2] = load_eight(key_row(h, min(first + j, end - 1)), 8 * eighth);
  }
  for (int i = get_local_id(0); i < BLOCK / 2 * PART / 8; i += GROUP_SIZE) {
    const int pair = i % 8, d = i / 8 % (PART / 8) * 8, step = i / PART, key = first + 16 * step + 2 * pair;
    const ushort8 even = load_eight(value_row(h, min(key, end - 1)), first_d + d);
    const XmxPairs both = {as_int8(upsample(load_eight(value_row(h, min(key + 1, end - 1)), first_d + d), even))};
    UNROLL
    for (int e = 0; e < 8; ++e) block->values[step][d + e][pair] = both.at[e];
  }
  for (int j = get_local_id(0); j < BLOCK; j += GROUP_SIZE) {
    const int key = min(first + j, end - 1);
    block->key_scales[j] = first + j >= end || is_padding(h, key) ? -1.0f : scale_of(key_row(h, key));
    block->value_scales[j] = scale_of(value_row(h, key));
  }
}

// Stages the sub-group's rows as B operands, and stores what the scores of this lane's must be multiplied by. Were that
// carried through the loop, LLVM's search for CRC loops would not end.
INLINE void stage_queries(const Head* h, int first_row, local half* to, local float* own_scale) {
  KEEP_LOOP
  for (int r = 0; r < SUBGROUP_SIZE; ++r) {
    float elements[LANE_ELEMENTS], scale;
    load_query(h, min(first_row + r, last_row_of(h)), elements);
    SCALE_FOR_F16(elements, HEAD_DIM, scale);
    FOR_LANE_ELEMENTS(i, d, HEAD_DIM) to[(d / 2 * SUBGROUP_SIZE + r) * 2 + d % 2] = elements[i];
    if (r == subgroup_lane()) *own_scale = scale * h->geometry.scale;
  }
}

KERNEL attention_xmx(ATTENTION_ARGUMENTS) {
  local XmxB queries[SUBGROUPS][STEPS][SUBGROUP_SIZE];
  local Block block;
  local float query_scales[GROUP_SIZE];
  // The last rows see the most keys, so they start first.
  const int place = get_num_groups(0) - 1 - get_group_id(0), first_d = place % PARTS * PART;
  const Head h = head_of_block(ARGUMENTS_AS_HEAD, step, place / PARTS, GROUP_SIZE);
  const int last_row = last_row_of(&h), first_row = h.first_row + subgroup_index() * SUBGROUP_SIZE;
  if (h.first_row > last_row) return;
  const int row = min(first_row + subgroup_lane(), last_row),
            end = end_key(&h, min(h.first_row + GROUP_SIZE - 1, last_row));
  stage_queries(&h, first_row, (local half*)queries[subgroup_index()], query_scales + get_local_id(0));
  const float query_scale = query_scales[get_local_id(0)];

  // Each value has a scale of its own, which joins its weight. The sums count in `unit`, the largest such product so
  // far, and that keeps the weights within f16's range.
  XmxSums sums[PART / 8];
  float top = -INFINITY, total = 0.0f, unit = 0.0f;
  UNROLL
  for (int i = 0; i < PART / 8; ++i) sums[i].all = 0.0f;

  KEEP_LOOP
  for (int first = first_key(&h, h.first_row); first < end; first += BLOCK) {
    barrier(CLK_LOCAL_MEM_FENCE);
    stage_block(&h, first, end, first_d, &block);
    barrier(CLK_LOCAL_MEM_FENCE);

    XmxSums scores[BLOCK / 8];
    UNROLL
    for (int i = 0; i < BLOCK / 8; ++i) scores[i].all = 0.0f;
    KEEP_LOOP
    for (int s = 0; s < STEPS; ++s) {
      const XmxB query = xmx_load_local_b((local const int*)queries[subgroup_index()][s]);
      UNROLL
      for (int i = 0; i < BLOCK / 8; ++i)
        scores[i].all = xmx_multiply(xmx_load_local_a((local const ushort*)block.keys[i][s]), query, scores[i].all);
    }

#define SCORE(j) scores[(j) / 8].at[(j) % 8]
    const float old_top = top;
    UNROLL
    for (int j = 0; j < BLOCK; ++j) {
      const float scale = block.key_scales[j];
      SCORE(j) = scale < 0.0f ? -INFINITY : masked(&h, row, first + j, SCORE(j) * query_scale * scale);
      top = fmax(top, SCORE(j));
    }
    const float base = top == -INFINITY ? 0.0f : top, rescale = native_exp(old_top - base), old_unit = unit * rescale;
    total *= rescale, unit = fmax(old_unit, 0x1p-100f);
    UNROLL
    for (int j = 0; j < BLOCK; ++j) {
      const float weight = native_exp(SCORE(j) - base);
      total += weight, SCORE(j) = weight * block.value_scales[j], unit = fmax(unit, SCORE(j));
    }
    const float per_unit = 1.0f / unit;
    XmxPairs weights[BLOCK / 16];
    UNROLL
    for (int j = 0; j < BLOCK; j += 2)
      weights[j / 16].at[j % 16 / 2] = xmx_pair(SCORE(j) * per_unit, SCORE(j + 1) * per_unit);

    UNROLL
    for (int i = 0; i < PART / 8; ++i) {
      sums[i].all *= old_unit * per_unit;
      UNROLL
      for (int s = 0; s < BLOCK / 16; ++s)
        sums[i].all =
            xmx_multiply(xmx_load_local_a((local const ushort*)block.values[s][8 * i]), weights[s].all, sums[i].all);
    }
  }

  if (first_row + subgroup_lane() > last_row) return;
  total = final_total(&h, row, top, total);
  const float factor = total == 0.0f ? 0.0f : unit / total;
  UNROLL
  for (int i = 0; i < PART / 8; ++i) {
    const float8 gates = (float8)(gates4(&h, row, first_d + 8 * i), gates4(&h, row, first_d + 8 * i + 4));
    vstore8(sums[i].all * factor * gates, i, output_of(&h, row) + first_d);
  }
}
