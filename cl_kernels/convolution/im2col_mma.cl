// Writes a convolution's windows as the rows of a narrow tensor (narrow.h), one for each group. A row's terms are
// [channel][tap]. A work-group takes the same piece of neighbouring rows, four lanes each.
//
// x is [images][groups][channels][...]. Constants: those of window.h.
#include "narrow.h"
#include "window.h"

KERNEL im2col_mma(global const float* restrict x, global uint4* restrict narrow, Extent extent, int rows, int groups,
                  int channels) {
  // For each term of the piece, in the lanes' order: its tap, and its distance from the first tap of the first channel.
  local int4 terms[16][4];
  const uint taps = volume(SIZE), row_pieces = CEIL_DIV(channels * taps, 64), tiles = CEIL_DIV(rows, GROUP_SIZE / 4);
  const uint column = (uint)get_group_id(0) / tiles, item = get_local_id(0), t = item % 4;
  if (item < 64) {
    const uint k = column % row_pieces * 64 + item / 32 * 32 + 8 * t + item / 4 % 8, tap = k % taps;
    const int4 offset = (int4)(tap % SIZE.x, tap / SIZE.x % SIZE.y, tap / SIZE.x / SIZE.y, 0) * DILATION;
    const int distance = k / taps * volume(extent.in) + index_of(offset, extent.in);
    terms[item / 4][t] = (int4)(offset.xyz, k < channels * taps ? distance : -1);
  }
  const int own_row = (uint)get_group_id(0) % tiles * (GROUP_SIZE / 4) + item / 4, row = min(own_row, rows - 1);
  const int4 origin = place_of(row % volume(extent.out), extent.out) * STRIDE - extent.before;
  x += ((long)(row / volume(extent.out)) * groups + column / row_pieces) * channels * volume(extent.in) +
       index_of(origin, extent.in);
  barrier(CLK_LOCAL_MEM_FENCE);

  float4 values[4];
  UNROLL
  for (int i = 0; i < 4; ++i) {
    float four[4];
    UNROLL
    for (int j = 0; j < 4; ++j) {
      const int4 term = terms[4 * i + j][t];
      four[j] = is_inside(origin + term, extent.in) & (term.w >= 0) ? x[term.w] : 0.0f;
    }
    values[i] = (float4)(four[0], four[1], four[2], four[3]);
  }
  store_piece(narrow, (size_t)groups * row_pieces * rows, (size_t)column * rows + row, own_row < rows, values);
}
