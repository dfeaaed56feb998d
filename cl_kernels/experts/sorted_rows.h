// The rows of a product by expert, sorted into tiles that each meet one matrix. expert_sort.h writes this table.
//
// An expert's rows fill consecutive tiles in their order, and the rest of its last tile is padding. The host knows only
// how many tiles there can be at most, so those from `tile_count` on are all padding. A *slot* is a place in a tile,
// counted through all tiles.
//
// Constants: SORTED_TILE_ROWS, and ROUTED if that many output rows share an input row.
#pragma once
#include "common.h"

#define NO_ROW (-1)

typedef struct {
  int expert;
  // Those of all the expert's tiles.
  int expert_rows;
  // Output rows, then NO_ROW.
  int rows[SORTED_TILE_ROWS];
} RowTile;

typedef struct {
  int tile_count;
  RowTile first_tile;
} SortedRows;

#define ROW_TILE(sorted, tile) (&(sorted)->first_tile + (tile))
#define TILE_OF_SLOT(sorted, slot) ROW_TILE(sorted, (uint)(slot) / SORTED_TILE_ROWS)
#define ROW_IN_SLOT(sorted, slot) (TILE_OF_SLOT(sorted, slot)->rows[(uint)(slot) % SORTED_TILE_ROWS])

// Padding reads the first row.
INLINE uint input_row_of(int output_row) {
#ifdef ROUTED
  return (uint)max(output_row, 0) / ROUTED;
#else
  return max(output_row, 0);
#endif
}
