// What product_mma does to its sums, 64 columns at a time.
//
// The f32 output and the residual are [product][row][column], or with CHANNELS_FIRST
// [image][product][column][position]. The residual is added after the activation, or with CHANNELS_FIRST before it, as
// fc.h and convolution.h define. With GATED, columns alternate between gate and up, and the output has half as many.
//
// Constants: ACTIVATION(a), HAS_BIAS, HAS_RESIDUAL, GATED, CHANNELS_FIRST, WIDE_OUTPUT, NARROW_OUTPUT, SCALED_RIGHT
// (the right operand's columns have scales), WHOLE_PIECES (the columns are a multiple of 64).
#pragma once
#define QUICK_FUNCTIONS
#include "functions.h"
#include "product.h"

typedef struct {
  global const float *right_scales, *bias, *residual;
  global float* wide;
  global uint4* narrow;
} Outputs;

INLINE size_t row_start(Sizes sizes, Tile tile, int row) {
  row = min(row, sizes.rows - 1);
  if (!CHANNELS_FIRST) return ((size_t)tile.product * sizes.rows + row) * (GATED ? sizes.columns / 2 : sizes.columns);
  const size_t plane = ((size_t)(row / sizes.positions) * sizes.products + tile.product) * sizes.columns;
  return plane * sizes.positions + row % sizes.positions;
}

// Of columns n and n + 1, which lie `step` apart; past the end they repeat the last.
INLINE float2 load_pair(global const float* p, int n, int columns, long step, bool together) {
  if (WHOLE_PIECES && together) return *(global const float2*)(p + n);
  if (WHOLE_PIECES) return (float2)(p[n * step], p[(n + 1) * step]);
  return (float2)(p[min(n, columns - 1) * step], p[min(n + 1, columns - 1) * step]);
}

INLINE float2 load_residual(global const float* row, int n, Sizes sizes) {
  if (GATED) return row[min(n, sizes.columns - 1) / 2];
  return load_pair(row, n, sizes.columns, CHANNELS_FIRST ? sizes.positions : 1, !CHANNELS_FIRST);
}

// With CHANNELS_FIRST: starts the warp's part on its way into the L2 cache, 8 rows of a column for each lane.
INLINE void prefetch_residual(global const float* residual, Sizes sizes, Tile tile) {
#if INLINE_PTX
  residual += row_start(sizes, tile, tile.row + subgroup_lane() % 2 * 8);
  UNROLL
  for (int first = 0; first < COLUMNS; first += 16) {
    const long n = min(tile.column + first + subgroup_lane() / 2, sizes.columns - 1);
    asm volatile("prefetch.global.L2 [%0];" ::"l"(residual + n * sizes.positions));
  }
#endif
}

INLINE void store_pair(global float* row, int n, Sizes sizes, float2 pair) {
  const long step = CHANNELS_FIRST ? sizes.positions : 1;
  if (WHOLE_PIECES && !CHANNELS_FIRST && !GATED) {
    *(global float2*)(row + n) = pair;
    return;
  }
  if (WHOLE_PIECES || n < sizes.columns) row[GATED ? n / 2 : n * step] = pair.x;
  if (!GATED && (WHOLE_PIECES || n + 1 < sizes.columns)) row[(n + 1) * step] = pair.y;
}

INLINE float activated(float a) { return ACTIVATION(a); }

INLINE float2 finish_pair(float2 sums, float2 residual) {
  if (HAS_RESIDUAL && CHANNELS_FIRST) sums += residual;
  sums = GATED ? (float2)(activated(sums.x) * sums.y) : (float2)(activated(sums.x), activated(sums.y));
  return HAS_RESIDUAL && !CHANNELS_FIRST ? sums + residual : sums;
}

// Or else the compiler moves each load behind its store's guard, and they wait for each other.
INLINE void pin_octet(float4 v) {
#if INLINE_PTX
  asm volatile("" ::"f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
#endif
}

INLINE void finish_piece(float4* octets, Outputs to, Sizes sizes, Tile tile, int first_column, local uint4* staging) {
  const int row = tile.row + subgroup_lane() / 4, first = first_column + subgroup_lane() % 4 * 2;
  const size_t upper = row_start(sizes, tile, row), lower = row_start(sizes, tile, row + 8);
  UNROLL
  for (int i = 0; i < 8; ++i) {
    const int n = first + 8 * i;
    float4 v = octets[i], residual = 0.0f;
    if (HAS_RESIDUAL)
      residual = (float4)(load_residual(to.residual + upper, n, sizes), load_residual(to.residual + lower, n, sizes));
    if (SCALED_RIGHT)
      v *= load_pair(to.right_scales + (size_t)tile.product * 8 * sizes.strips, n, sizes.columns, 1, true).xyxy;
    if (HAS_BIAS) v += load_pair(to.bias + (size_t)tile.product * sizes.columns, n, sizes.columns, 1, true).xyxy;
    v = (float4)(finish_pair(v.lo, residual.lo), finish_pair(v.hi, residual.hi));
    if (NARROW_OUTPUT && !WHOLE_PIECES) v = select((float4)0.0f, v, (int4)(n, n + 1, n, n + 1) < sizes.columns);
    octets[i] = v;
  }
  UNROLL
  for (int i = 0; i < 8 && WIDE_OUTPUT && HAS_RESIDUAL; ++i) pin_octet(octets[i]);
  UNROLL
  for (int i = 0; i < 8 && WIDE_OUTPUT; ++i) {
    if (row < sizes.rows) store_pair(to.wide + upper, first + 8 * i, sizes, octets[i].lo);
    if (row + 8 < sizes.rows) store_pair(to.wide + lower, first + 8 * i, sizes, octets[i].hi);
  }
  if (NARROW_OUTPUT) {
    store_pieces(to.narrow, (size_t)CEIL_DIV(sizes.columns, 64) * sizes.rows,
                 (size_t)(first_column / 64) * sizes.rows + tile.row, sizes.rows - tile.row, octets, staging);
  }
}
