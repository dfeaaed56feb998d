// Multiplies the weights that fixed_point.h cannot: floating-point ones, nf4, and any in groups of 16. They are
// widened to tf32, which has f16's precision and f32's range.
//
// The two columns of a slot (product_parts.h) are the two steps of its units.
#pragma once
#include "round_reads.h"

#if INLINE_PTX

INLINE uint to_tf32(float x) {
  uint bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// A lane holds A[g][t], A[g+8][t], A[g][t+4], A[g+8][t+4], and B[t][g], B[t+4][g].
INLINE float4 mma_tf32(uint4 a, uint2 b, float4 c) {
  float c0 = c.x, c1 = c.y, c2 = c.z, c3 = c.w;
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  return (float4)(c0, c1, c2, c3);
}

#else

INLINE uint to_tf32(float x) { return isnan(x) ? as_uint(x) : (as_uint(x) + 0x1000) & ~0x1fffu; }

EMULATED float4 mma_tf32(uint4 a, uint2 b, float4 c) {
  const int g = subgroup_lane() / 4, t = subgroup_lane() % 4;
  for (int i = 0; i < 4; ++i) {
    const float4 rows = as_float4(intel_sub_group_shuffle(a, 4 * g + i));
    const float2 even = as_float2(intel_sub_group_shuffle(b, 8 * t + i));
    const float2 odd = as_float2(intel_sub_group_shuffle(b, 8 * t + 4 + i));
    c += (float4)(dot(rows.even, even), dot(rows.even, odd), dot(rows.odd, even), dot(rows.odd, odd));
  }
  return c;
}

#endif

INLINE uint4 vector_to_tf32(float4 x) { return (uint4)(to_tf32(x.x), to_tf32(x.y), to_tf32(x.z), to_tf32(x.w)); }

constant float nf4_values[16] = {NF4_VALUES}, e2m1_values[16] = {E2M1_VALUES};

// Each lane keeps the value of one code, for the others to fetch.
INLINE float own_code_value(constant Matrix* m) {
  const int code = subgroup_lane() % 16;
  return m->codes == NF4_CODES ? nf4_values[code] : m->codes == E2M1_CODES ? e2m1_values[code] : 0.0f;
}

INLINE float decode(constant Matrix* m, uint word, int shift, float code_value) {
  const uint code = (word >> shift ^ m->flip) & ((1 << m->bits) - 1);
  if (m->codes == E4M3_CODES) return widen_e4m3(code);
  return m->codes != INTEGER_CODES ? subgroup_shuffle(code_value, code) : (float)(int)code;
}

INLINE float2 read_floats(constant Matrix* m, local const uchar* round, int tile, int line) {
  const uint2 bits = read_line(m, round, tile, line);
  if (m->codes == F32_CODES) return as_float2(bits);
  if (m->codes == BF16_CODES) return (float2)(widen_bf16(bits.x), widen_bf16(bits.x >> 16));
  return (float2)(widen_f16(bits.x), widen_f16(bits.x >> 16));
}

// The lane's two outputs at column 4t + 2 * pair of a unit's step, and then at the next column.
INLINE float4 read_values(constant Matrix* m, local const uchar* round, int tile, int column, bool second, int step,
                          int pair, float code_value) {
  if (m->bits > 8) {
    const int line = column + 16 * step + subgroup_lane() % 4 * 4 + 2 * pair;
    return (float4)(read_floats(m, round, tile, line), read_floats(m, round, tile, line + 1));
  }
  uint2 words;
  if (m->bits == 8) {
    const uint4 both = read_bytes(m, round, tile, column);
    words = step == 0 ? both.lo : both.hi;
  } else {
    const uint2 both = read_nibbles(m, round, tile, column, second);
    words.x = step == 0 ? both.x : both.y, words.y = words.x >> 4;
  }
  return (float4)(decode(m, words.x, 16 * pair, code_value), decode(m, words.x, 16 * pair + 8, code_value),
                  decode(m, words.y, 16 * pair, code_value), decode(m, words.y, 16 * pair + 8, code_value));
}

// The A operand of half a step.
INLINE uint4 read_weights(constant Matrix* m, local const uchar* round, int tile, int column, bool second, int step,
                          int pair, int group, float code_value) {
  float4 values = read_values(m, round, tile, column, second, step, pair, code_value);
  if (m->zero_bytes > 0 || m->zero != 0.0f) values -= read_zeros(m, round, tile, group).xyxy;
  return vector_to_tf32(values * read_scales(m, round, tile, group).xyxy);
}
