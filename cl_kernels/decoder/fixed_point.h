// Multiplies integer codes by activations in 16-bit fixed point, on the integer tensor cores. Widening 4-bit codes to
// f16 takes five instructions a word, which is too slow to catch up with memory after a wait.
//
// An activation is two signed digits of base 256, which take the two columns of its slot (product_parts.h). One
// instruction takes a unit: 16 even columns, then 16 odd ones. The sums are exact.
//
// A byte of 4-bit codes is 16 * odd + even, for two neighbouring columns. It serves as it is for the odd one, since
//
//   16 * (even * x_even + odd * x_odd) = 16 * even * (x_even - x_odd / 16) + byte * x_odd
//
// Twice an f4e2m1 is an integer from -12 to 12, so those codes become bytes with a zero point.
#pragma once
#include "round_reads.h"

#define LARGEST_INTEGER 32000.0f

INLINE bool pairs_codes(constant Matrix* m) { return m->bits == 4 && m->codes == INTEGER_CODES; }

// What 1 in the A operand stands for.
INLINE float code_unit(constant Matrix* m) { return pairs_codes(m) ? 1.0f / 16 : m->codes == E2M1_CODES ? 0.5f : 1.0f; }

INLINE float2 fixed_zeros(constant Matrix* m, local const uchar* round, int tile, int group) {
  const float2 zeros = read_zeros(m, round, tile, group);
  return m->codes == E2M1_CODES ? 2.0f * zeros + 12.0f : zeros;
}

// The four f4e2m1 in the low half of `codes`, each as 12 plus twice its value.
INLINE uint e2m1_bytes(uint codes) {
  const uint magnitudes = codes & 0x7777;
  return permute_bytes(permute_bytes(0x0f0e0d0cu, 0x18141210u, magnitudes),
                       permute_bytes(0x090a0b0cu, 0x00040608u, magnitudes), (codes >> 1 & 0x4444) | 0x3210);
}

INLINE float4 paired_for_codes(constant Matrix* m, float4 x) {
  if (pairs_codes(m)) x.even = fma(x.odd, -1.0f / 16, x.even);
  return x;
}

// A NaN stays, and like an infinity reaches the results through the step.
INLINE float larger_magnitude(float largest, float x) {
#if INLINE_PTX
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabs(x)));
  return largest;
#else
  return as_float(max(as_uint(largest), as_uint(fabs(x))));
#endif
}

INLINE float largest_of_vector(float4 x) {
  return larger_magnitude(larger_magnitude(fabs(x.x), x.y), larger_magnitude(fabs(x.z), x.w));
}

// What 1 stands for in the slot of which this lane has seen the `largest`.
INLINE float step_of_slot(float largest) {
  UNROLL
  for (int mask = 1; mask < 8; mask *= 2) largest = larger_magnitude(largest, subgroup_xor(largest, mask));
  return larger_magnitude(largest, 1e-30f) * (1.0f / LARGEST_INTEGER);
}

// A unit's B operand. Lanes 4 apart have loaded its two steps, and trade so that one has the low digits of both.
INLINE uint2 digits_of(float4 x, float inverse_step) {
  // The addend leaves the integer plus 128 in the low bits, which makes the second byte the high digit.
  const uint4 bits = as_uint4(fma(x, (float4)inverse_step, (float4)(0x1.8p23f + 128.0f)));
  const bool high = subgroup_lane() & 4;
  const uint even = permute_bytes(bits.x, bits.z, 0x5140), odd = permute_bytes(bits.y, bits.w, 0x5140);
  const uint kept = permute_bytes(even, odd, high ? 0x7632 : 0x5410);
  const uint got = as_uint(subgroup_xor(as_float(permute_bytes(even, odd, high ? 0x5410 : 0x7632)), 4));
  const uint2 digits =
      (uint2)(permute_bytes(kept, got, high ? 0x1054 : 0x5410), permute_bytes(kept, got, high ? 0x3276 : 0x7632));
  return digits ^ (high ? 0 : 0x80808080u);
}

// The A operand of codes that are all 1, which sums the activations for the zero points.
INLINE uint4 ones_for(constant Matrix* m) {
  return pairs_codes(m) ? (uint4)((uint2)0x10101010u, (uint2)0x11111111u) : (uint4)0x01010101u;
}

// A unit of 4-bit codes as bytes of two columns: a word for each of the lane's outputs.
INLINE uint2 read_pairs(constant Matrix* m, local const uchar* round, int tile, int column, bool second) {
  const uint2 w = read_nibbles(m, round, tile, column, second) ^ m->flip * 0x11111111u;
  return (uint2)(permute_bytes(w.x, w.y, 0x6420), permute_bytes(w.x, w.y, 0x7531));
}

// Two units at once, with one sum for their even columns and one for the odd. That spares the shift of each word, and
// pays where many units follow before the first sum is multiplied by 16.
INLINE void multiply_by_parity(constant Matrix* m, local const uchar* round, int tile, int column, uint2 first,
                               uint2 second, int4 sums[2]) {
  const uint4 bytes = (uint4)(read_pairs(m, round, tile, column, false), read_pairs(m, round, tile, column + 32, true));
  sums[1] = mma_bytes(bytes, (uint2)(first.y, second.y), sums[1]);
  sums[0] = mma_bytes(bytes & 0x0f0f0f0fu, (uint2)(first.x, second.x), sums[0]);
}

INLINE uint4 read_codes(constant Matrix* m, local const uchar* round, int tile, int column, bool second) {
  if (m->bits == 8) {
    const uint4 w = read_bytes(m, round, tile, column) ^ m->flip * 0x01010101u;
    return (uint4)(permute_bytes(w.x, w.z, 0x6420), permute_bytes(w.x, w.z, 0x7531), permute_bytes(w.y, w.w, 0x6420),
                   permute_bytes(w.y, w.w, 0x7531));
  }
  const uint2 bytes = read_pairs(m, round, tile, column, second);
  if (m->codes == E2M1_CODES) {
    const uint2 low = (uint2)(e2m1_bytes(bytes.x), e2m1_bytes(bytes.y));
    const uint2 high = (uint2)(e2m1_bytes(bytes.x >> 16), e2m1_bytes(bytes.y >> 16));
    return (uint4)(permute_bytes(low.x, high.x, 0x6420), permute_bytes(low.y, high.y, 0x6420),
                   permute_bytes(low.x, high.x, 0x7531), permute_bytes(low.y, high.y, 0x7531));
  }
  return (uint4)(bytes * 16 & 0xf0f0f0f0u, bytes);
}

INLINE float2 join_digits(int4 sums) { return convert_float2(as_int2(as_uint2(sums.odd) * 256 + as_uint2(sums.even))); }

// Of the slot whose sums a lane gets: what 1 in them stands for, and the sum of its activations as they were rounded.
typedef struct {
  float unit, sum;
} SpanScale;

INLINE float2 scale_sums(int4 products, SpanScale x, float2 scales, float2 zeros) {
  return (join_digits(products) - zeros * x.sum) * (scales * x.unit);
}
