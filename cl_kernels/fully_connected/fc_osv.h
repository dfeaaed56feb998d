// Reads VECTOR neighbouring outputs of an osv layout, two columns at a time.
#pragma once
#include "fc.h"
#include "vector.h"

// The bytes from one pair of columns to the next.
#define PAIR_BYTES (W_TILE * W_BITS / 4)

typedef struct {
  floatv even, odd;
} Pair;

INLINE floatv decode_vector(intv codes) {
#ifdef W_NF4
  const float16 table = vload16(0, nf4_values);
  return shuffle(table, as_uintv(codes));
#else
  return convert_floatv(codes);
#endif
}

INLINE Pair load_pair(global const uchar* p) {
  Pair pair;
#if defined(W_FLOAT_TYPE)
  pair.even = LOAD_VECTOR(W_FLOAT_TYPE, (global const STORED(W_FLOAT_TYPE)*)p);
  pair.odd = LOAD_VECTOR(W_FLOAT_TYPE, (global const STORED(W_FLOAT_TYPE)*)p + W_TILE);
#elif W_BITS == 8
  pair.even = decode_vector(convert_intv(*(global const ucharv*)p) ^ W_FLIP);
  pair.odd = decode_vector(convert_intv(*(global const ucharv*)(p + W_TILE)) ^ W_FLIP);
#else
  const intv codes = convert_intv(*(global const ucharv*)p) ^ (W_FLIP * 17);
  pair.even = decode_vector(codes & 15);
  pair.odd = decode_vector(codes >> 4);
#endif
  return pair;
}

INLINE floatv load_scales(global const uchar* weights, size_t n, int k) {
#ifdef W_SCALE_TYPE
  return LOAD_VECTOR(W_SCALE_TYPE, scales_at(weights, n, group_of(k)));
#else
  return 1.0f;
#endif
}

INLINE floatv load_zeros(global const uchar* weights, size_t n, int k) {
#ifdef W_ZERO_TYPE
  return LOAD_VECTOR(W_ZERO_TYPE, zeros_at(weights, n, group_of(k)));
#else
  return W_ZERO;
#endif
}

// A span is SPAN columns that share a scale. Only where groups have an odd size does a span, then of 2, cross one.
#define ODD_GROUPS (W_GROUPS > 1 && W_GROUP % 2 == 1)
