// Reads the codes and the tables of a round in the ring (matrices.h), from the mma layout or an osv one.
//
// Lane (g, t) gets outputs 2g and 2g + 1 of a tile and, of each step of 16 columns, columns 4t to 4t + 3. `column`
// counts from the start of the round, and is a multiple of 32.
#pragma once
#include "matrices.h"

// In an osv layout a line is a column of a band's outputs, or two columns of 4-bit codes. This gives the lane's two.
INLINE uint2 read_line(constant Matrix* m, local const uchar* round, int tile, int line) {
  const int bytes = max(m->bits / 8, 1), lines = m->round_columns / (m->bits == 4 ? 2 : 1);
  const int output = tile % m->band_tiles * 16 + subgroup_lane() / 4 * 2;
  local const uchar* at = round + ((tile / m->band_tiles * lines + line) * 16 * m->band_tiles + output) * bytes;
  if (bytes == 4) return *(local const uint2*)at;
  return (uint2)(bytes == 2 ? *(local const uint*)at : *(local const ushort*)at, 0);
}

INLINE uint read_lines(constant Matrix* m, local const uchar* round, int tile, int first, int second) {
  return low_halves(read_line(m, round, tile, first).x, read_line(m, round, tile, second).x);
}

// A unit of 4-bit codes: a word for each step. The unit is the second of its 64 columns if `second`.
INLINE uint2 read_nibbles(constant Matrix* m, local const uchar* round, int tile, int column, bool second) {
  if (m->band_tiles > 0) {
    const int line = column / 2 + subgroup_lane() % 4 * 2;
    return (uint2)(read_lines(m, round, tile, line, line + 1), read_lines(m, round, tile, line + 8, line + 9));
  }
  const uint4 words =
      ((local const uint4*)(round + 8 * (tile * m->round_columns + column - 32 * second)))[subgroup_lane()];
  return second ? words.hi : words.lo;
}

// A unit of 8-bit codes: for each step a word of columns 4t and 4t + 2, and a word of the other two.
INLINE uint4 read_bytes(constant Matrix* m, local const uchar* round, int tile, int column) {
  if (m->band_tiles == 0)
    return ((local const uint4*)(round + 16 * (tile * m->round_columns + column)))[subgroup_lane()];
  const int line = column + subgroup_lane() % 4 * 4;
  return (uint4)(read_lines(m, round, tile, line, line + 2), read_lines(m, round, tile, line + 1, line + 3),
                 read_lines(m, round, tile, line + 16, line + 18), read_lines(m, round, tile, line + 17, line + 19));
}

// The round's group that has a column of the matrix. `start` is the round's first column.
INLINE int group_in_round(constant Matrix* m, uint start, uint column) {
  if (m->groups == 1) return 0;
  return m->span % m->group == 0 ? (column - start) / m->group : column / m->group - start / m->group;
}

INLINE float2 read_scales(constant Matrix* m, local const uchar* round, int tile, int group) {
  local const uchar* at =
      round + m->round_scales_at + table_index(m, tile, group, subgroup_lane() / 4 * 2) * m->scale_bytes;
  if (m->scale_bytes == 0) return 1.0f;
  if (m->scale_bytes == 4) return *(local const float2*)at;
  const uint both = *(local const uint*)at;
  return (float2)(widen_f16(both), widen_f16(both >> 16));
}

INLINE float2 read_zeros(constant Matrix* m, local const uchar* round, int tile, int group) {
  local const uchar* at =
      round + m->round_zeros_at + table_index(m, tile, group, subgroup_lane() / 4 * 2) * m->zero_bytes;
  if (m->zero_bytes == 0) return m->zero;
  if (m->zero_bytes == 4) return *(local const float2*)at;
  // Under these high bytes a byte reads as the float 2^23 + byte, which is quicker than a conversion.
  const uint both = *(local const ushort*)at;
  return as_float2((uint2)(permute_bytes(both, 0x4b000000, 0x7440), permute_bytes(both, 0x4b000000, 0x7441))) - 0x1p23f;
}
