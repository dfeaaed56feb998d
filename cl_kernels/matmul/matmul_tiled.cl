// The product of two batches of f32 matrices with any strides. The walk runs over the batch; its tensors are where the
// two matrices start. A work-group takes one tile of one product. Constants: those of tile.h.
#include "walk.h"

typedef struct {
  global const float *a, *b;
  global float* y;
  // From row to row and from term to term in a, and from column to column and from term to term in b.
  long4 steps;
  long columns;
} Product;

#define LEFT(p, row, k) p->a[(row)*p->steps.x + (k)*p->steps.y]
#define RIGHT(p, column, k) p->b[(column)*p->steps.z + (k)*p->steps.w]
INLINE void finish(const Product* p, int row, int column, float sum) { p->y[row * p->columns + column] = sum; }
#include "tile.h"

KERNEL matmul_tiled(global const float* a, global const float* b, global float* y, Walk walk, long4 steps, int rows,
                    int columns, int terms) {
  local Slab slabs[2];
  const size_t tiles = tile_count(rows, columns), matrix = get_group_id(0) / tiles;
  long at[WALK_TENSORS];
  start_run(&walk, matrix, at);
  const Product product = {a + at[0], b + at[1], y + matrix * rows * columns, steps, columns};
  multiply_tile(&product, get_group_id(0) % tiles, rows, columns, terms, slabs);
}
