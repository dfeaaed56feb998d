// The sizes and the tile of product_mma, which its loads and its epilogue share.
#pragma once
#include "narrow.h"
#include "window.h"

#define ROWS (16 * SUBGROUPS)
#define OCTETS (COLUMNS / 8)

// Segments are measured in these parts of the terms, so that one program serves every number of terms.
#define CHUNKS 48
#define SUM_VECTORS OCTETS
#include "stream_k.h"

typedef struct {
  // Of each product. With WINDOWED, `terms` are those of one tap.
  int rows, columns, terms, products;
  // The left operand's rows; the right one's strips, and the terms that each holds.
  int left_rows, strips, strip_terms;
  // The rows of one image.
  int positions;
} Sizes;

// The first row is the warp's, and the first column the work-group's.
typedef struct {
  int product, row, column;
} Tile;

INLINE Tile tile_at(uint index, Sizes sizes) {
  const uint down = CEIL_DIV((uint)sizes.rows, ROWS), across = CEIL_DIV((uint)sizes.columns, COLUMNS);
  const uint2 at = locate_tile(index % (down * across), down, across);
  const Tile tile = {index / (down * across), at.x * ROWS + 16 * subgroup_index(), at.y * COLUMNS};
  return tile;
}
