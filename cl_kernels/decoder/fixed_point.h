// Multiplies 4-bit codes by activations in 16-bit fixed point, on the integer tensor cores. Widening codes to f16 takes
// five instructions a word, which is too slow to catch up with memory after a wait. This takes two.
//
// A byte of codes is 16 * odd + even, for two neighbouring columns. The bytes are one A operand as they are, and their
// low halves are another:
//
//   16 * (codes . x) = 16 * (low . x_even) + (bytes - low) . x_odd
//
// B's eight columns are two groups, each as x_even and x_odd, each as two signed digits of base 256. The sums are
// exact.
#pragma once
#include "mma.h"

#define GROUP_BLOCKS (W_GROUP / 64)
#define LARGEST_INTEGER 32000.0f

// A chunk of 128 activations, which share a scale.
typedef struct {
  uint2 blocks[2][16];
} Digits;

// For each group: what 1 in the sums stands for, and the sum of its activations as they were rounded, in that unit.
typedef float2 GroupScale;

// The warp converts a chunk, of which this lane has four. A NaN or an infinity reaches the results through the scale.
INLINE void store_digits(local Digits* digits, local GroupScale* scales, float4 x) {
  const int lane = subgroup_lane();
  const uint4 sizes = as_uint4(x) << 1;
  const uint largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)) >> 1;
  const float step = as_float(max(warp_largest_uint(largest), as_uint(1e-30f))) * (1.0f / LARGEST_INTEGER);
  // The addend leaves the integer plus 128 in the low bits, which makes the second byte the high digit.
  const float addend = 0x1.8p23f + 128.0f;
  const uint4 bits = as_uint4(fma(x, (float4)native_recip(step), (float4)addend));

  // Lanes of two neighbouring steps trade, so that one has the even columns of both and the other the odd.
  const bool second = lane & 4;
  const uint even = permute_bytes(bits.x, bits.z, 0x5140), odd = permute_bytes(bits.y, bits.w, 0x5140);
  const uint traded = as_uint(subgroup_xor(as_float(second ? even : odd), 4));
  const uint a = second ? traded : even, b = second ? odd : traded;
  local uint* to = (local uint*)&digits->blocks[lane / 16][(lane & 4) * 2 + lane % 4] + lane / 8 % 2;
  to[0] = low_halves(a, b) ^ 0x80808080u, to[8] = high_halves(a, b);

  const int own = bits.x + bits.y + bits.z + bits.w - 4 * as_uint(addend);
  UNROLL
  for (int group = 0; group < 128 / W_GROUP; ++group) {
    const int sum = warp_sum(lane / (W_GROUP / 4) == group ? own : 0);
    if (lane == 0) scales[group] = (GroupScale)(step / 16, 16 * sum);
  }
}

// Takes the blocks of two groups, which follow each other, and the digits of group lane / 16. Gives 16 times the sums
// of outputs 2g and 2g + 1 over group t / 2: over its even columns if t is even, and else over the odd.
INLINE int2 multiply_groups(local const uint4* codes, local const uint2* digits) {
  const int lane = subgroup_lane(), t = lane % 4;
  uint2 sums = 0;
  UNROLL
  for (int group = 0; group < 2; ++group) {
    int4 bytes = 0, low = 0;
    UNROLL
    for (int block = 0; block < GROUP_BLOCKS; ++block) {
      const uint4 w = codes[32 * (group * GROUP_BLOCKS + block) + lane] ^ W_FLIP * 0x11111111u;
      const uint4 a = (uint4)(permute_bytes(w.x, w.y, 0x6420), permute_bytes(w.x, w.y, 0x7531),
                              permute_bytes(w.z, w.w, 0x6420), permute_bytes(w.z, w.w, 0x7531));
      const uint2 b = digits[16 * block + lane % 16];
      bytes = mma_bytes(a, b, bytes), low = mma_bytes(a & 0x0f0f0f0fu, b, low);
    }
    const uint of_bytes = t == 2 * group + 1 ? 1 : 0, of_low = t == 2 * group ? 16 : -of_bytes;
    sums += of_bytes * as_uint2(bytes.odd * 256 + bytes.even) + of_low * as_uint2(low.odd * 256 + low.even);
  }
  return as_int2(sums);
}
