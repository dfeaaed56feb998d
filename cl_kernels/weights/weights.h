// Where a weight matrix keeps its elements. One buffer holds the codes, then the scales, then the zero points;
// docs/kernels.md defines the layouts.
//
// Constants: W_LAYOUT, W_TILE (outputs stored together), W_BITS, W_FLIP (what turns a signed code into an unsigned
// one; zero points are stored shifted to match), W_FLOAT_TYPE, W_E4M3 or W_CODE_VALUES unless the codes are integers,
// W_E2M1 for f4e2m1, W_SCALE_TYPE and W_ZERO_TYPE where those tables exist, W_ZERO (the zero point without a table),
// and W_GROUP. Sizes: W_ROWS and W_COLUMNS (both padded), W_GROUPS, W_SCALES_AT, W_ZEROS_AT.
#pragma once
#include "common.h"

#define LAYOUT_OI 0
#define LAYOUT_OSV 1
#define LAYOUT_MMA 2

// The position of W[n][k], counted in elements of W_BITS.
INLINE size_t code_index(size_t n, size_t k, size_t columns) {
  const size_t tile_start = n / W_TILE * W_TILE * columns, row = n % W_TILE;
#if W_LAYOUT == LAYOUT_MMA && W_BITS == 4
  const size_t lane = row / 2 * 4 + k % 16 / 4;
  return tile_start + k / 64 * 1024 + lane * 32 + k % 64 / 16 * 8 + k % 4 / 2 * 4 + row % 2 * 2 + k % 2;
#elif W_LAYOUT == LAYOUT_MMA
  const size_t lane = row / 2 * 4 + k % 16 / 4;
  return tile_start + k / 32 * 512 + lane * 16 + k % 32 / 16 * 8 + k % 2 * 4 + k % 4 / 2 * 2 + row % 2;
#elif W_BITS == 4
  return tile_start + k / 2 * 2 * W_TILE + row * 2 + k % 2;
#else
  return tile_start + k * W_TILE + row;
#endif
}

// The position of the scale and zero point of row n's group.
INLINE size_t group_index(size_t n, size_t group, size_t rows, size_t groups) {
#if W_LAYOUT == LAYOUT_OSV
  return group * rows + n;
#else
  return (n / W_TILE * groups + group) * W_TILE + n % W_TILE;
#endif
}

#ifdef W_ROWS

INLINE int group_of(uint k) { return W_GROUPS == 1 ? 0 : min(k / W_GROUP, W_GROUPS - 1u); }

INLINE global const uchar* codes_at(global const uchar* weights, size_t n, size_t k) {
  return weights + code_index(n, k, W_COLUMNS) * W_BITS / 8;
}

#ifdef W_SCALE_TYPE
INLINE global const STORED(W_SCALE_TYPE) * scales_at(global const uchar* weights, size_t n, int group) {
  return (global const STORED(W_SCALE_TYPE)*)(weights + W_SCALES_AT) + group_index(n, group, W_ROWS, W_GROUPS);
}
INLINE float load_scale(global const uchar* weights, size_t n, int group) {
  return LOAD(W_SCALE_TYPE, scales_at(weights, n, group), 0);
}
#else
INLINE float load_scale(global const uchar* weights, size_t n, int group) { return 1.0f; }
#endif

#ifdef W_ZERO_TYPE
INLINE global const STORED(W_ZERO_TYPE) * zeros_at(global const uchar* weights, size_t n, int group) {
  return (global const STORED(W_ZERO_TYPE)*)(weights + W_ZEROS_AT) + group_index(n, group, W_ROWS, W_GROUPS);
}
INLINE float load_zero(global const uchar* weights, size_t n, int group) { return *zeros_at(weights, n, group); }
#else
INLINE float load_zero(global const uchar* weights, size_t n, int group) { return W_ZERO; }
#endif

#ifdef W_CODE_VALUES
constant float code_values[16] = {W_CODE_VALUES};
#endif

// What a code stands for before its zero point and scale.
INLINE float decode(uint code) {
#if defined(W_CODE_VALUES)
  return code_values[code];
#elif defined(W_E4M3)
  return widen_e4m3(code);
#elif !defined(W_FLOAT_TYPE)
  return (int)(code ^ W_FLIP);
#elif W_BITS == 32
  return as_float(code);
#else
  return WIDEN(W_FLOAT_TYPE, code);
#endif
}

INLINE float load_weight(global const uchar* weights, size_t n, int k) {
  const size_t index = code_index(n, k, W_COLUMNS);
#if W_BITS == 4
  const uint code = weights[index / 2] >> (index % 2 * 4) & 15;
#else
  const uint code = ((global const STORED(PASTE(u, W_BITS))*)weights)[index];
#endif
  return (decode(code) - load_zero(weights, n, group_of(k))) * load_scale(weights, n, group_of(k));
}

#endif
