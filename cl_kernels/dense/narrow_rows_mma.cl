// Makes a narrow tensor (narrow.h) from f32 with any strides. Four lanes take a piece.
//
// The walk runs over the pieces in their order. Its tensors are where a piece starts in x, and the number in its row of
// its first element; a row has `terms` elements, `step` apart.
//
// Constants: PIECE, PIECE_TERMS (the elements of a piece that are not padding), IN_VECTORS (all is in aligned float4).
#include "narrow.h"
#include "walk.h"

#define ELEMENT(i) ((i) < count ? x[at[0] + (i)*step] : 0.0f)

KERNEL narrow_rows_mma(global const float* restrict x, global uint4* restrict narrow, Walk walk, long pieces, long step,
                       int terms) {
  const INDEX piece = min((long)(get_global_id(0) / 4), pieces - 1);
  long at[WALK_TENSORS];
  start_run(&walk, piece, at);
  const int count = min(PIECE_TERMS, terms - (int)at[1]);

  float4 values[2 * PIECE_TURNS];
  UNROLL
  for (int j = 0; j < 2 * PIECE_TURNS; ++j) {
    const int i = j / 2 * 32 + subgroup_lane() % 4 * 8 + j % 2 * 4;
#if IN_VECTORS
    values[j] = i < count ? *(global const float4*)(x + at[0] + i) : 0.0f;
#else
    values[j] = (float4)(ELEMENT(i), ELEMENT(i + 1), ELEMENT(i + 2), ELEMENT(i + 3));
#endif
  }
  store_piece(narrow, pieces, piece, get_global_id(0) / 4 < pieces, values);
}
