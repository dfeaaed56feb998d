// Reads VECTOR neighbouring outputs of an osv layout, two columns at a time.
#pragma once
#include "fc.h"
#include "vector.h"

// A *line* has one element of each of a tile's outputs, or one byte with its two 4-bit codes.
#define LINE_COLUMNS (W_BITS == 4 ? 2 : 1)
#define ELEMENT_BYTES (W_BITS * LINE_COLUMNS / 8)
#define LINE_BYTES (W_TILE * ELEMENT_BYTES)
// The bytes from one pair of columns to the next.
#define PAIR_BYTES (W_TILE * W_BITS / 4)

typedef struct {
  floatv even, odd;
} Pair;

// What the code at bit `at` of a word stands for, before its zero point and scale.
INLINE float code_in(uint word, int at) {
  const uint mask = UINT_MAX >> (32 - W_BITS);
#if defined(W_FLOAT_TYPE) || defined(W_CODE_VALUES) || defined(W_E4M3)
  return decode(word >> at & mask);
#elif defined(CONVERTS_BYTES)
  // Intel's GPUs before Xe-HPC pick a byte for free as they convert it.
  const uchar4 bytes = as_uchar4(word);
  const uchar byte = at < 8 ? bytes.x : at < 16 ? bytes.y : at < 24 ? bytes.z : bytes.w;
  return decode(byte >> at % 8 & mask);
#else
  // Elsewhere a conversion can take as long as eight multiplications. This makes the code the units' digits of a float.
  word = (word ^ W_FLIP * (UINT_MAX / mask)) >> (at & 16);
  const float above = power_of_two(23 - at % 16);
  // The offset is always 0. One instruction can mask and set the bits, but not if the compiler sees two constants.
  return as_float((word & mask << at % 16) | (as_uint(above) + (uint)get_global_offset(0))) - above;
#endif
}

// A kernel that scales sums, not weights, can multiply by *summands*: the codes times a power of two that depends on
// their place. It first multiplies the inputs of even and odd columns by a Boost, and later gets the true sum by
// `unboosted`. With SUBNORMAL_CODES a summand is the masked word itself, read as a subnormal number, which saves one of
// a weight's three instructions. Otherwise all those factors are 1.
typedef struct {
  float2 inputs;
  float back;
} Boost;

#ifdef SUBNORMAL_CODES

INLINE float summand_in(uint word, int at) {
  const uint mask = UINT_MAX >> (32 - W_BITS), shift = at < 24 ? 0 : 8;
  return as_float((word ^ W_FLIP * (UINT_MAX / mask)) >> shift & mask << (at - shift));
}

// For inputs of about this magnitude at most. At 2^32, they leave the subnormal sums more than f32's usual precision.
INLINE Boost boost_for(float magnitude) {
  const int exponent = max(exponent_of(magnitude), -94);
  const Boost boost = {power_of_two(32 - exponent) * (float2)(1.0f, W_BITS == 4 ? 0x1p-4f : 1.0f),
                       power_of_two(exponent)};
  return boost;
}

INLINE float unboosted(float sum, int output, Boost boost) {
  return sum * power_of_two(149 - 32 - min(output % 4, 2) * 8) * boost.back;
}

#else

INLINE float summand_in(uint word, int at) { return code_in(word, at); }
INLINE Boost boost_for(float magnitude) { return (Boost){(float2)1.0f, 1.0f}; }
INLINE float unboosted(float sum, int output, Boost boost) { return sum; }

#endif

// One column of the VECTOR outputs that `words` hold of a line.
INLINE floatv codes_in(const uint* words, int column) {
  Lanes codes;
  UNROLL
  for (int i = 0; i < VECTOR; ++i)
    codes.at[i] = code_in(words[i * ELEMENT_BYTES / 4], i * ELEMENT_BYTES % 4 * 8 + 4 * column);
  return codes.all;
}

#if VECTOR * ELEMENT_BYTES <= 4
typedef uint Words;
#elif VECTOR * ELEMENT_BYTES == 8
typedef uint2 Words;
#elif VECTOR * ELEMENT_BYTES == 16
typedef uint4 Words;
#else
typedef uint8 Words;
#endif

// A pair as it is stored, so that a kernel can load it long before it decodes it. It takes 4 to 32 bytes of a line.
typedef struct {
  union {
    Words all;
    uint at[sizeof(Words) / 4];
  } lines[2 / LINE_COLUMNS];
} StoredPair;

INLINE StoredPair fetch_pair(global const uchar* p) {
  StoredPair stored;
  UNROLL
  for (int i = 0; i < 2 / LINE_COLUMNS; ++i) stored.lines[i].all = *(global const Words*)(p + i * LINE_BYTES);
  return stored;
}

INLINE Pair decode_pair(StoredPair stored) {
  const Pair pair = {codes_in(stored.lines[0].at, 0), codes_in(stored.lines[1 / LINE_COLUMNS].at, LINE_COLUMNS - 1)};
  return pair;
}

// The same for the scales and zero points of column k.
typedef struct {
#ifdef W_SCALE_TYPE
  STORED_VECTOR(W_SCALE_TYPE) scales;
#endif
#ifdef W_ZERO_TYPE
  STORED_VECTOR(W_ZERO_TYPE) zeros;
#else
  bool no_zeros;
#endif
} StoredTables;

INLINE StoredTables fetch_tables(global const uchar* weights, size_t n, int k) {
  StoredTables stored;
#ifdef W_SCALE_TYPE
  stored.scales = *(global const STORED_VECTOR(W_SCALE_TYPE)*)scales_at(weights, n, group_of(k));
#endif
#ifdef W_ZERO_TYPE
  stored.zeros = *(global const STORED_VECTOR(W_ZERO_TYPE)*)zeros_at(weights, n, group_of(k));
#else
  stored.no_zeros = true;
#endif
  return stored;
}

INLINE floatv scales_in(StoredTables stored) {
#ifdef W_SCALE_TYPE
  return WIDEN_VECTOR(W_SCALE_TYPE, stored.scales);
#else
  return 1.0f;
#endif
}

INLINE floatv zeros_in(StoredTables stored) {
#ifdef W_ZERO_TYPE
  return WIDEN_VECTOR(W_ZERO_TYPE, stored.zeros);
#else
  return W_ZERO;
#endif
}

INLINE floatv load_scales(global const uchar* weights, size_t n, int k) {
  return scales_in(fetch_tables(weights, n, k));
}
INLINE floatv load_zeros(global const uchar* weights, size_t n, int k) { return zeros_in(fetch_tables(weights, n, k)); }

// A span is SPAN columns that share a scale. Only where groups have an odd size does a span, then of 2, cross one.
#define ODD_GROUPS (W_GROUPS > 1 && W_GROUP % 2 == 1)

// A GEMV is so short that a trip to memory at its end counts. An item loads the addends of its pair `early`, if it has
// the registers.
#define FETCH_ADDENDS(early, row, n)              \
  Addends addends = {(float2)0.0f, (float2)0.0f}; \
  if ((early) && HAS_OUTPUT(row) && (n) < N) addends = ADDENDS_OF(row, n)
#define FINISH_FETCHED_PAIR(early, row, n, sums) \
  if (HAS_OUTPUT(row) && (n) < N) store_sums(y, OUTPUT_ROW(row), n, sums, (early) ? addends : ADDENDS_OF(row, n))
