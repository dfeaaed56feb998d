// Fully connected for one or a few rows on any GPU. It reads an osv layout once, in f32.
//
// A work-group takes one tile of W_TILE outputs. Its items are COLUMNS wide, with VECTOR outputs each, and SLICES deep:
// the slices take turns at the spans of K and are summed through local memory. Constants: ROWS, SPAN, VECTOR.
#include "fc_osv.h"

#define COLUMNS (W_TILE / VECTOR)
#define SLICES (GROUP_SIZE / COLUMNS)

KERNEL fc_portable(FC_ARGUMENTS) {
  local floatv partial[SLICES][COLUMNS];
  local float partial_squares[SLICES];
  const int item = get_local_id(0), column = item % COLUMNS, slice = item / COLUMNS;
  const int first_n = get_group_id(0) * W_TILE, first_row = get_group_id(1) * ROWS;
  const size_t n = FIRST_WEIGHT_ROW(first_row) + first_n + column * VECTOR;
  floatv sums[ROWS];
  float squares[ROWS];
  UNROLL
  for (int r = 0; r < ROWS; ++r) sums[r] = 0.0f, squares[r] = 0.0f;

  for (int first_k = slice * SPAN; first_k < (IS_IDLE(first_row) ? 0 : K); first_k += SLICES * SPAN) {
    global const uchar* codes = codes_at(weights, n, first_k);
    const floatv scale = load_scales(weights, n, first_k), offset = -load_zeros(weights, n, first_k) * scale;
    const floatv odd_scale = ODD_GROUPS ? load_scales(weights, n, first_k + 1) : scale;
    const floatv odd_offset = ODD_GROUPS ? -load_zeros(weights, n, first_k + 1) * odd_scale : offset;
    UNROLL
    for (int i = 0; i < SPAN; i += 2) {
      const int k = first_k + i;
      if (K % SPAN == 0 || k < K) {
        const bool has_odd = K % 2 == 0 || k + 1 < K;
        const Pair pair = load_pair(codes + i / 2 * PAIR_BYTES);
        const floatv even = pair.even * scale + offset, odd = pair.odd * odd_scale + odd_offset;
        UNROLL
        for (int r = 0; r < ROWS; ++r) {
          const float a = INPUT_ROW(first_row + r)[k], b = has_odd ? INPUT_ROW(first_row + r)[k + 1] : 0.0f;
          sums[r] += a * GAMMA(k) * even;
          sums[r] += b * GAMMA(k + has_odd) * odd;
          squares[r] += a * a + b * b;
        }
      }
    }
  }

  UNROLL
  for (int r = 0; r < ROWS; ++r) {
    partial[slice][column] = sums[r];
    if (column == 0) partial_squares[slice] = squares[r];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int pair = item; pair < W_TILE / 2; pair += GROUP_SIZE) {
      float2 total = 0.0f;
      float total_squares = 0.0f;
      for (int s = 0; s < SLICES; ++s) total += ((local float2*)partial[s])[pair], total_squares += partial_squares[s];
      FINISH_PAIR(first_row + r, first_n + 2 * pair, total * norm_factor(total_squares));
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
