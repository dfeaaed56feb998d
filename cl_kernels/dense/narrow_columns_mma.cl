// Makes product_mma's right operand from matrices that are not f16 in an osv layout already: [product][strip][term] of
// 8 columns in f16, and for each column the power of two by which it was divided. A work-group takes one strip.
//
// The source is a weight matrix if weights.h's constants are given. Otherwise it is f32, `steps` apart from column to
// column and from term to term, and the walk runs over the products.
#include "narrow.h"
#include "walk.h"

#ifdef W_ROWS
#include "weights.h"
#define ELEMENT(k) load_weight(source, column, k)
#else
#define ELEMENT(k) ((global const float*)source)[at[0] + column * steps.x + (k)*steps.y]
#endif

KERNEL narrow_columns_mma(global const uchar* restrict source, global ushort* restrict right,
                          global float* restrict scales, Walk walk, long2 steps, int columns, int terms) {
  local float shared[SUBGROUPS][8];
  const size_t strip = get_group_id(0);
  const int strips = CEIL_DIV(columns, 8), within = get_local_id(0) % 8;
  const int column = min((int)(strip % strips) * 8 + within, columns - 1);
  long at[WALK_TENSORS];
  start_run(&walk, strip / strips, at);

  float largest = 0.0f;
#pragma unroll 8
  for (int k = get_local_id(0) / 8; k < terms; k += GROUP_SIZE / 8) largest = fmax(largest, fabs(ELEMENT(k)));
  largest = fmax(largest, subgroup_xor(largest, 8));
  largest = fmax(largest, subgroup_xor(largest, 16));
  if (subgroup_lane() < 8) shared[subgroup_index()][within] = largest;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = 0; i < SUBGROUPS; ++i) largest = fmax(largest, shared[i][within]);

  const float scale = scale_for(largest);
  if (get_local_id(0) < 8) scales[8 * strip + within] = scale;
#pragma unroll 8
  for (int k = get_local_id(0) / 8; k < terms; k += GROUP_SIZE / 8)
    right[(strip * terms + k) * 8 + within] = pack_half2(ELEMENT(k) * inverse(scale), 0.0f);
}
