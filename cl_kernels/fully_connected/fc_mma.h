// Loads integer, f4e2m1 or f8e4m3 weights as tensor-core fragments, from the mma layout or, through a transposition,
// from an osv one.
//
// A tile is 16 outputs, a step 16 columns and a block 4 steps. Whatever the layout, a lane ends up with two
// neighbouring outputs (A's rows g and g + 8) and, of each step, columns 4t and 4t + 2 (a.xy) and 4t + 1 and 4t + 3
// (a.zw). The activations are arranged to match.
#pragma once
#include "fc.h"
#include "mma.h"

#define BLOCK_WORDS W_BITS
#define BLOCKS (W_COLUMNS / 64)
#define TILE_COUNT (CEIL_DIV(N, W_TILE) * W_TILE / 16)
// An osv32 or osv64 row of bytes covers several tiles, which are loaded together.
#define TILES_TOGETHER (W_TILE / 16)

// The first of this lane's two outputs in a tile.
INLINE int first_output(int tile, int g) {
  return tile / TILES_TOGETHER * W_TILE + g / 2 * (W_TILE / 4) + tile % TILES_TOGETHER * 4 + g % 2 * 2;
}

// The first of the TILES tiles of the `index`-th taker. The last taker steps back to stay inside the matrix, so that a
// taker's tiles lie at constant distances; it stores only the outputs that are its own.
#define FIRST_TILE(index) min((int)(index)*TILES, TILE_COUNT - TILES)

// Where this lane's loads start, for the tiles from weight row n on.
typedef struct {
  global const uchar *codes, *scales, *zeros;
} Cursor;

#define SCALE_BYTES sizeof(STORED(W_SCALE_TYPE))
#ifdef W_ZERO_TYPE
#define ZERO_BYTES sizeof(STORED(W_ZERO_TYPE))
#else
#define ZERO_BYTES 0
#endif

INLINE Cursor cursor_at(global const uchar* weights, size_t n) {
  const size_t entry = group_index(n + first_output(0, subgroup_lane() / 4), 0, W_ROWS, W_GROUPS);
  const int lane_bytes = W_LAYOUT == LAYOUT_MMA ? 16 : W_TILE / 4;
  const Cursor cursor = {weights + n * (W_COLUMNS * W_BITS / 8) + subgroup_lane() * lane_bytes,
                         weights + W_SCALES_AT + entry * SCALE_BYTES, weights + W_ZEROS_AT + entry * ZERO_BYTES};
  return cursor;
}

// Loads one block of the TILES_TOGETHER tiles that start `tile` tiles after the cursor.
INLINE void load_block(Cursor cursor, int tile, int block, uint (*words)[BLOCK_WORDS]) {
  global const uchar* p = cursor.codes + (uint)block * (8 * W_TILE * W_BITS) + (size_t)tile * (2 * W_COLUMNS * W_BITS);
  UNROLL
  for (int i = 0; i < BLOCK_WORDS; ++i) {
#if W_LAYOUT == LAYOUT_MMA
    if (i % 4 == 0) {
      const uint4 v = stream16(p + i * 128);
      words[0][i] = v.x, words[0][i + 1] = v.y, words[0][i + 2] = v.z, words[0][i + 3] = v.w;
    }
#elif W_TILE == 16
    words[0][i] = ((global const uint*)p)[i * 32];
#elif W_TILE == 32
    const uint2 v = ((global const uint2*)p)[i * 32];
    words[0][i] = v.x, words[1][i] = v.y;
#else
    const uint4 v = stream16(p + i * 512);
    words[0][i] = v.x, words[1][i] = v.y, words[2][i] = v.z, words[3][i] = v.w;
#endif
  }
}

// Without high bits, unpack_step gives what the codes stand for times CODE_UNIT. Those of columns 4t + 1 and 4t + 3
// also come out multiplied by ODD_FACTOR, which saves a shift.
#if defined(W_E2M1) || defined(W_E4M3)
#define FLOAT_CODES
#define CODE_UNIT (W_BITS == 4 ? 0x1p-14f : 0x1p-8f)
#define ODD_FACTOR 1
// The code at the top of each half becomes its sign, the low end of its exponent and the start of its fraction.
INLINE uint code_halves_of(uint word) {
  return and_xor(word, 0x80008000u, W_BITS == 4 ? word >> 3 & 0x0e000e00u : word >> 1 & 0x3f803f80u);
}
#else
#define CODE_UNIT 0x1p-24f
#define ODD_FACTOR (W_BITS == 4 ? 16 : 1)
#endif

// A step's unsigned codes in the low bits of each half, with `high_bits` above them.
INLINE uint4 unpack_step(const uint* words, int step, uint high_bits) {
#if W_BITS == 4
  const uint even = W_LAYOUT == LAYOUT_MMA ? words[step] : transpose_8x8(words[step]), odd = even;
#else
  const uint even = words[2 * step], odd = words[2 * step + 1];
#endif
#ifdef FLOAT_CODES
  const int even_rise = 8 - W_BITS;
  return (uint4)(code_halves_of(even << (8 + even_rise)), code_halves_of(even << even_rise), code_halves_of(odd << 8),
                 code_halves_of(odd));
#else
  const uint mask = ((1u << W_BITS) - 1) * 0x10001u, flip = W_FLIP * 0x10001u;
  const uint odd_mask = mask * ODD_FACTOR, even_bits = flip | high_bits, odd_bits = flip * ODD_FACTOR | high_bits;
  return (uint4)(and_xor(even, mask, even_bits), and_xor(even >> 8, mask, even_bits), and_xor(odd, odd_mask, odd_bits),
                 and_xor(odd >> 8, odd_mask, odd_bits));
#endif
}

// The scales and zero points of two neighbouring outputs, as stored: converting them would wait for the load.
typedef struct {
  uint2 scales, zeros;
} GroupBits;

INLINE uint2 load_two(global const void* p, int element_bytes) {
  if (element_bytes == 4) return *(global const uint2*)p;
  return (uint2)(element_bytes == 2 ? *(global const uint*)p : *(global const ushort*)p, 0);
}

INLINE GroupBits load_group_bits(Cursor cursor, int tile, int k) {
  const size_t along = (size_t)(uint)group_of(k) * group_index(0, 1, W_ROWS, W_GROUPS);
  const size_t across = group_index(first_output(tile, 0), 0, W_ROWS, W_GROUPS);
  GroupBits bits = {load_two(cursor.scales + along * SCALE_BYTES + across * SCALE_BYTES, SCALE_BYTES), (uint2)0};
  if (ZERO_BYTES > 0) bits.zeros = load_two(cursor.zeros + along * ZERO_BYTES + across * ZERO_BYTES, ZERO_BYTES);
  return bits;
}

INLINE float2 scales_of(GroupBits bits) {
  if (SCALE_BYTES == 4) return as_float2(bits.scales);
  return (float2)(widen_f16(bits.scales.x), widen_f16(bits.scales.x >> 16));
}

INLINE float2 zeros_of(GroupBits bits) {
#ifdef W_ZERO_TYPE
  if (ZERO_BYTES == 4) return as_float2(bits.zeros);
  return (float2)((int)(bits.zeros.x & 255), (int)(bits.zeros.x >> 8));
#else
  return W_ZERO;
#endif
}

// What turns the codes of two neighbouring outputs into f16 weights. Each word holds one value twice.
typedef struct {
  uint2 scales, even_offsets, odd_offsets;
} Dequantizer;

INLINE uint both_halves(float value) { return pack_half2(value, value); }

// The zero points must be integers. `weight_scale` is a power of two, and an f16 value if the scales are.
INLINE Dequantizer dequantizer_of(GroupBits bits, float weight_scale) {
  const uint scales = SCALE_BYTES == 2
                          ? half2_multiply(bits.scales.x, both_halves(weight_scale))
                          : pack_half2(as_float(bits.scales.x) * weight_scale, as_float(bits.scales.y) * weight_scale);
#ifdef FLOAT_CODES
  const uint2 even = both_halves(-W_ZERO), odd = even;
#else
  // Under the byte 0xe4 a zero point reads as the f16 -1024 - zero.
  const uint2 even =
      ZERO_BYTES == 0 ? (uint2)both_halves(-1024.0f - W_ZERO)
                      : (uint2)(permute_bytes(bits.zeros.x, 0xe4, 0x4040), permute_bytes(bits.zeros.x, 0xe4, 0x4141));
  const uint one = both_halves(1.0f), rise = both_halves(1024.0f - 1024.0f / ODD_FACTOR);
  const uint2 odd = ODD_FACTOR == 1 ? even : (uint2)(half2_fma(even.x, one, rise), half2_fma(even.y, one, rise));
#endif
  const Dequantizer result = {(uint2)(low_halves(scales, scales), high_halves(scales, scales)), even, odd};
  return result;
}

// Under these high bits an integer code reads as the f16 1024 + code, from which the zero point is subtracted exactly.
INLINE uint4 dequantize(const uint* words, int step, Dequantizer by) {
  const uint4 a = unpack_step(words, step, 0x64006400u);
#ifdef FLOAT_CODES
  const uint one = both_halves(1.0f / CODE_UNIT), shrink = one;
#else
  const uint one = both_halves(1.0f), shrink = both_halves(1.0f / ODD_FACTOR);
#endif
  return (uint4)(half2_multiply(half2_fma(a.x, one, by.even_offsets.x), by.scales.x),
                 half2_multiply(half2_fma(a.y, one, by.even_offsets.y), by.scales.y),
                 half2_multiply(half2_fma(a.z, shrink, by.odd_offsets.x), by.scales.x),
                 half2_multiply(half2_fma(a.w, shrink, by.odd_offsets.y), by.scales.y));
}

// Columns k to k + 3 of a row, and 0 past its end.
INLINE float4 load_four(global const float* row, int k) {
  if (K % 4 == 0) return k < K ? *(global const float4*)(row + k) : 0.0f;
  return (float4)(k < K ? row[k] : 0.0f, k + 1 < K ? row[k + 1] : 0.0f, k + 2 < K ? row[k + 2] : 0.0f,
                  k + 3 < K ? row[k + 3] : 0.0f);
}

INLINE float largest_magnitude(float4 v) { return fmax(fmax(fabs(v.x), fabs(v.y)), fmax(fabs(v.z), fabs(v.w))); }

// Activations are scaled so that the largest has this exponent, which leaves f16's range for the small ones.
#define OPERAND_EXPONENT 10
