// Copies product_mma's operands into local memory, a chunk of 64 terms at a time.
//
// With WINDOWED the product is a convolution's implicit GEMM. A chunk is then 64 channels at one tap, a row of the left
// operand the position that the tap reads, and the right one's terms are in the filters' order, [channel][tap].
#pragma once
#include "product.h"

#ifdef WINDOWED
#define TAPS (uint) volume(SIZE)
#else
#define TAPS 1u
#endif

// Both in the order of `swizzle`: [64 columns][term] and [row].
typedef struct {
  uint4 right[COLUMNS / 64][8 * 64];
  uint4 left[SUBGROUPS][8 * 16];
} Stage;

// Lane l follows row l % 16 of its warp's. Rows past the end repeat the last.
typedef struct {
  global const uint4* vectors;
  global const float* scales;
  int rows, first_row;
  int4 first_tap, size;
} Left;

INLINE Left locate_left(global const uint4* narrow, Sizes sizes, Extent extent, Tile tile) {
  const size_t pieces = (size_t)CEIL_DIV(sizes.terms, 64) * sizes.left_rows, first = tile.product * pieces;
  const int row = min(tile.row + subgroup_lane() % 16, sizes.rows - 1);
  Left left = {narrow + 8 * first, scales_after(narrow, sizes.products * pieces) + first, sizes.left_rows, row};
#ifdef WINDOWED
  left.first_row = row / sizes.positions * volume(extent.in);
  left.first_tap = place_of(row % sizes.positions, extent.out) * STRIDE - extent.before;
  left.size = extent.in;
#endif
  return left;
}

// Negative in the padding.
INLINE int source_row(const Left* left, uint chunk) {
#ifdef WINDOWED
  const uint tap = chunk % TAPS;
  const int4 from = left->first_tap + (int4)(tap % SIZE.x, tap / SIZE.x % SIZE.y, tap / SIZE.x / SIZE.y, 0) * DILATION;
  const int row = left->first_row + index_of(from, left->size);
  return is_inside(from, left->size) ? row : -1;
#else
  return left->first_row;
#endif
}

INLINE size_t first_piece(const Left* left, uint chunk) { return (size_t)(chunk / TAPS) * (uint)left->rows; }

// In the padding it is another row's.
INLINE global const float* piece_scale(const Left* left, uint chunk) {
  return left->scales + first_piece(left, chunk) + (uint)max(source_row(left, chunk), 0);
}

INLINE void fetch_left(bool wanted, local Stage* stage, local float* scales, const Left* left, Tile tile, uint chunk) {
  const int lane = subgroup_lane();
  copy_float_async(wanted & (lane < 16), scales + lane, piece_scale(left, chunk));
  global const uint4* from = left->vectors + 8 * first_piece(left, chunk) + lane % 8;
  UNROLL
  for (int i = 0; i < 4; ++i) {
    local uint4* to = stage->left[subgroup_index()] + swizzle(4 * i + lane / 8, lane % 8);
#ifdef WINDOWED
    const int row = as_int(subgroup_shuffle(as_float(source_row(left, chunk)), 4 * i + lane / 8));
    copy_async_or_zero(wanted, to, from + 8 * (size_t)max(row, 0), row >= 0);
#else
    copy_async_or_zero(wanted, to, from + 8 * (size_t)min(tile.row + 4 * i + lane / 8, left->rows - 1), true);
#endif
  }
}

#define STRIP_VECTORS (STRIP / 8u)

// The terms that a work-group copies in one turn, counted through one strip after another.
#define TURN_TERMS (GROUP_SIZE / STRIP_VECTORS)

// Neighbouring lanes take neighbouring vectors of the source. Strips past the end repeat the last. What depends on the
// lane is kept apart from what depends on the turn, which then becomes a constant offset.
INLINE void fetch_right(bool wanted, local Stage* stage, global const uint4* right, Sizes sizes, Tile tile,
                        uint chunk) {
  const uint item = get_local_id(0) % GROUP_SIZE, vector = item % STRIP_VECTORS, own_term = item / STRIP_VECTORS % 64;
  const uint first_channel = chunk / TAPS * 64;
  right += own_term * TAPS * STRIP_VECTORS + vector;
  UNROLL
  for (uint line = 0; line < 64 * COLUMNS / STRIP; line += TURN_TERMS) {
    const uint strip = line / 64 + item / STRIP_VECTORS / 64, octet = strip * STRIP_VECTORS + vector;
    global const uint4* from = right + (size_t)min((uint)tile.column / STRIP + strip, sizes.strips - 1u) *
                                           (uint)sizes.strip_terms * STRIP_VECTORS;
    from += (size_t)(first_channel * TAPS + chunk % TAPS) * STRIP_VECTORS;
    copy_async_or_zero(wanted, stage->right[octet / 8] + swizzle(own_term, octet % 8) + 8 * (line % 64),
                       from + line % 64 * TAPS * STRIP_VECTORS,
                       WHOLE_CHUNKS || first_channel + line % 64 + own_term < sizes.terms);
  }
}
