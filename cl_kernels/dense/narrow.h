// A narrow tensor holds a matrix in f16 with f32's range. Each row is cut into pieces of PIECE elements, the last one
// padded with zeros, and each piece is divided by its scale, the power of two that suits its largest element.
//
// One buffer has the elements as [piece of the row][row][PIECE], and then the scales as f32 [piece of the row][row].
// An image's rows are its positions, and their elements its channels.
#pragma once
#include "fragments.h"

#ifndef PIECE
#define PIECE 64
#endif
#define PIECE_VECTORS (PIECE / 8)

// Of a piece's largest element, which leaves most of f16's range for the small ones.
#define NARROW_EXPONENT 10

INLINE global float* scales_after(global const uint4* narrow, size_t pieces) {
  return (global float*)(narrow + pieces * PIECE_VECTORS);
}

INLINE float scale_for(float largest) { return power_of_two(exponent_of(largest) - NARROW_EXPONENT); }

// Of a power of two.
INLINE float inverse(float scale) { return as_float(0x7f000000 - as_int(scale)); }

INLINE float magnitude_of(float4 v) { return fmax(fmax(fabs(v.x), fabs(v.y)), fmax(fabs(v.z), fabs(v.w))); }

INLINE uint2 pack_half4(float4 v) { return (uint2)(pack_half2(v.x, v.y), pack_half2(v.z, v.w)); }

#define PIECE_TURNS CEIL_DIV(PIECE_VECTORS, 4)

// Four lanes store one piece, if it `exists`. Of every 32 elements, lane t has the 8 from 8t on.
INLINE void store_piece(global uint4* narrow, size_t pieces, size_t piece, bool exists, const float4* values) {
  const int t = subgroup_lane() % 4;
  float largest = 0.0f;
  UNROLL
  for (int i = 0; i < 2 * PIECE_TURNS; ++i) largest = fmax(largest, magnitude_of(values[i]));
  const float scale = scale_for(row_max(largest));
  if (exists && t == 0) scales_after(narrow, pieces)[piece] = scale;
  UNROLL
  for (int i = 0; i < PIECE_TURNS; ++i) {
    const uint4 halves =
        (uint4)(pack_half4(values[2 * i] * inverse(scale)), pack_half4(values[2 * i + 1] * inverse(scale)));
    if (exists && 4 * i + t < PIECE_VECTORS) narrow[piece * PIECE_VECTORS + 4 * i + t] = halves;
  }
}

// Stores a warp's sums of 16 rows by 64 columns as the pieces from `first` on, of which `count` exist. They pass
// through 128 vectors of `staging`, so that whole lines are written.
INLINE void store_pieces(global uint4* narrow, size_t pieces, size_t first, int count, const float4* octets,
                         local uint4* staging) {
  const int lane = subgroup_lane(), g = lane / 4, t = lane % 4;
  float2 largest = 0.0f;
  UNROLL
  for (int i = 0; i < 8; ++i) largest = fmax(largest, fmax(fabs(octets[i].xz), fabs(octets[i].yw)));
  const float2 scale = (float2)(scale_for(row_max(largest.x)), scale_for(row_max(largest.y)));
  if (t < 2 && g + 8 * t < count) scales_after(narrow, pieces)[first + g + 8 * t] = t == 0 ? scale.x : scale.y;
  UNROLL
  for (int i = 0; i < 8; ++i) {
    const uint2 words = pack_half4(octets[i] * (float2)(inverse(scale.x), inverse(scale.y)).xxyy);
    ((local uint*)(staging + swizzle(g, i)))[t] = words.x;
    ((local uint*)(staging + swizzle(g + 8, i)))[t] = words.y;
  }
  subgroup_barrier();
  UNROLL
  for (int i = 0; i < 4; ++i) {
    const int row = 4 * i + lane / 8;
    if (row < count) narrow[8 * first + 32 * i + lane] = staging[swizzle(row, lane % 8)];
  }
  subgroup_barrier();
}
