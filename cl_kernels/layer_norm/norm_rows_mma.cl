// LayerNorm, as layer_norm.cl computes it, or without CENTRES RMSNorm. The result is f32, or a narrow tensor
// (narrow.h), or both. A warp takes one row, which stays in registers unless it is long.
//
// Constants: WIDTH (a multiple of 4), EPSILON, CENTRES, HAS_GAMMA, HAS_BETA, WIDE_OUTPUT, NARROW_OUTPUT.
#include "narrow.h"

#define VECTORS (WIDTH / 4)
#define TURNS CEIL_DIV(VECTORS, 32)
#define IS_INSIDE(i) (VECTORS % 32 == 0 || (i) < VECTORS)
#define KEEPS_ROW (TURNS <= 16)

#if KEEPS_ROW
#define EACH_TURN UNROLL
#define VECTOR_AT(turn, i) kept[turn]
#else
#define EACH_TURN _Pragma("unroll 4")
#define VECTOR_AT(turn, i) x[min(i, VECTORS - 1)]
#endif
#define FOR_EACH_VECTOR EACH_TURN for (int turn = 0, i = subgroup_lane(); turn < TURNS; ++turn, i += 32)

INLINE float total_of(float4 v) { return subgroup_sum(v.x + v.y + v.z + v.w); }

KERNEL norm_rows_mma(global const float4* restrict x, global const float4* restrict gamma,
                     global const float4* restrict beta, global float4* restrict y, global uint4* restrict narrow,
                     long rows) {
  const size_t row = get_group_id(0) * SUBGROUPS + subgroup_index();
  if (row >= rows) return;
  x += row * VECTORS;
#if KEEPS_ROW
  float4 kept[TURNS];
  FOR_EACH_VECTOR kept[turn] = x[min(i, VECTORS - 1)];
#endif

  float4 sums = 0.0f;
  if (CENTRES) FOR_EACH_VECTOR sums += IS_INSIDE(i) ? VECTOR_AT(turn, i) : 0.0f;
  const float mean = CENTRES ? total_of(sums) / WIDTH : 0.0f;
  float4 squares = sums = 0.0f;
  FOR_EACH_VECTOR {
    const float4 centred = IS_INSIDE(i) ? VECTOR_AT(turn, i) - mean : 0.0f;
    sums += centred, squares += centred * centred;
  }
  const float rest = CENTRES ? total_of(sums) / WIDTH : 0.0f;
  const float factor = 1.0f / sqrt(fmax(total_of(squares) / WIDTH - rest * rest, 0.0f) + EPSILON);

  FOR_EACH_VECTOR {
    const int at = min(i, VECTORS - 1);
    float4 v = (VECTOR_AT(turn, i) - mean - rest) * factor;
    v = IS_INSIDE(i) ? v * (HAS_GAMMA ? gamma[at] : 1.0f) + (HAS_BETA ? beta[at] : 0.0f) : 0.0f;
    if (WIDE_OUTPUT && IS_INSIDE(i)) y[row * VECTORS + i] = v;
    if (!NARROW_OUTPUT) continue;
    float largest = row_max(magnitude_of(v));
    largest = fmax(largest, subgroup_xor(largest, 4));
    const float scale = scale_for(fmax(largest, subgroup_xor(largest, 8)));
    const uint2 halves = pack_half4(v * inverse(scale));
    const size_t piece = i / 16 * rows + row;
    if (IS_INSIDE(i / 16 * 16)) {
      ((global uint2*)narrow)[16 * piece + i % 16] = halves;
      if (i % 16 == 0) scales_after(narrow, CEIL_DIV(WIDTH, PIECE) * rows)[piece] = scale;
    }
  }
}
