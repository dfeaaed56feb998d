// Moves a piece of a weight matrix, whole tiles in the plain `oi` layout, to its place in the layout W_LAYOUT.
//
// A work-item moves one unit (a byte of two 4-bit codes, or one wider element) for each of UNITS column positions, and
// with them the scale and zero point of the groups with the same numbers. Constants: UNITS, and weights.h's types.
#include "weights.h"

#define UNIT_COLUMNS (W_BITS == 4 ? 2 : 1)
#if W_BITS == 4
typedef uchar Unit;
#else
typedef STORED(PASTE(u, W_BITS)) Unit;
#endif

#define MOVE_TABLE_ENTRY(type, from_at, to_at)                                               \
  ((global STORED(type)*)(weights + to_at))[group_index(first_row + row, i, rows, groups)] = \
      ((global const STORED(type)*)(piece + from_at))[row * groups + i]

KERNEL weights_reorder(global const uchar* restrict piece, global uchar* restrict weights, ulong first_row,
                       ulong piece_rows, ulong piece_columns, ulong piece_scales_at, ulong piece_zeros_at, ulong rows,
                       ulong columns, ulong groups, ulong scales_at, ulong zeros_at) {
  const uint row_units = columns / UNIT_COLUMNS, row_items = CEIL_DIV(max(row_units, (uint)groups), UNITS);
  const uint piece_units = piece_columns / UNIT_COLUMNS;
  // Neighbouring items take the rows of a tile, whose units lie together in the result.
  const uint item = get_global_id(0), first = item / W_TILE % row_items * UNITS;
  const size_t row = item / W_TILE / row_items * W_TILE + item % W_TILE;
  if (row >= piece_rows) return;
  for (uint i = first; i < first + UNITS; ++i) {
    if (i < row_units) {
      const size_t to = code_index(first_row + row, i * UNIT_COLUMNS, columns) / UNIT_COLUMNS;
      ((global Unit*)weights)[to] = i < piece_units ? ((global const Unit*)piece)[row * piece_units + i] : 0;
    }
    if (i < groups) {
#ifdef W_SCALE_TYPE
      MOVE_TABLE_ENTRY(W_SCALE_TYPE, piece_scales_at, scales_at);
#endif
#ifdef W_ZERO_TYPE
      MOVE_TABLE_ENTRY(W_ZERO_TYPE, piece_zeros_at, zeros_at);
#endif
    }
  }
}
