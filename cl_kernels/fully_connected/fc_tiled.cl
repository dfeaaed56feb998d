// The shape-agnostic fully connected kernel: any layout, any number of rows, all in f32.
//
// A work-group of SIDE x SIDE items computes TILE x TILE outputs, 4 x 4 each, from slabs of DEPTH columns that it
// stages in local memory, the weights decompressed. Constants: SIDE, and those of fc.h.
#include "fc.h"

#define TILE (4 * SIDE)
#define DEPTH 16

KERNEL fc_tiled(FC_ARGUMENTS) {
  local float4 inputs[DEPTH][SIDE + 1], slab[DEPTH][SIDE + 1];
  const int item = get_local_id(0), across = item % SIDE, down = item / SIDE;
  const int first_n = get_group_id(0) % CEIL_DIV(N, TILE) * TILE,
            first_row = get_group_id(0) / CEIL_DIV(N, TILE) * TILE;
  float4 sums[4] = {0.0f, 0.0f, 0.0f, 0.0f}, squares = 0.0f;

  for (int first_k = 0; first_k < (IS_IDLE(first_row) ? 0 : K); first_k += DEPTH) {
    for (int i = item; i < TILE * DEPTH; i += GROUP_SIZE) {
      const int k = first_k + i % DEPTH, line = i / DEPTH;
      const size_t n = FIRST_WEIGHT_ROW(first_row) + min(first_n + line, N - 1);
      ((local float*)inputs[i % DEPTH])[line] = k < K ? INPUT_ROW(first_row + line)[k] : 0.0f;
      ((local float*)slab[i % DEPTH])[line] = k < K ? load_weight(weights, n, k) * GAMMA(k) : 0.0f;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL
    for (int k = 0; k < DEPTH; ++k) {
      const float4 input = inputs[k][down], w = slab[k][across];
      sums[0] += input.x * w, sums[1] += input.y * w, sums[2] += input.z * w, sums[3] += input.w * w;
      squares += input * input;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  const float row_squares[4] = {squares.x, squares.y, squares.z, squares.w};
  UNROLL
  for (int i = 0; i < 4; ++i) {
    const int row = first_row + 4 * down + i, n = first_n + 4 * across;
    const float4 result = sums[i] * norm_factor(row_squares[i]);
    FINISH_PAIR(row, n, result.lo);
    FINISH_PAIR(row, n + 2, result.hi);
  }
}
