// Fully connected on sub-groups of 16 lanes with block reads, for any number of rows. It reads an osv layout, in f32.
//
// A lane owns outputs lane, lane + 16, ... of one tile, so each line of the layout is one block read, and the
// activations are read once and broadcast from registers. A work-group takes one tile and ROWS rows; its sub-groups
// take turns at the spans of K and are summed through local memory. Constants: ROWS, SPAN (a multiple of 16).
#include "fc.h"
#include "subgroup.h"

#define PARTS (W_TILE / 16)
// A line holds one element, or one byte of two 4-bit codes, for each output of the tile.
#define LINE_COLUMNS (W_BITS == 4 ? 2 : 1)
#define STEP_READS (16 / LINE_COLUMNS * PARTS / 8)

INLINE uint8 read_lines(global const uchar* p, int i) {
#if W_BITS == 32
  return block_read8((global const uint*)p + i * 128);
#elif W_BITS == 16
  return convert_uint8(block_read8_ushort((global const ushort*)p + i * 128));
#else
  return convert_uint8(block_read8_uchar(p + i * 128));
#endif
}

KERNEL fc_subgroups(FC_ARGUMENTS) {
  local float partial[SUBGROUPS][ROWS][W_TILE], partial_squares[SUBGROUPS][ROWS];
  const int lane = subgroup_lane(), slice = subgroup_index();
  const int first_row = get_group_id(0) * ROWS, first_n = get_group_id(1) * W_TILE;
  const size_t n = FIRST_WEIGHT_ROW(first_row) + first_n;
  float sums[ROWS][PARTS] = {{0.0f}}, squares[ROWS] = {0.0f};

  for (int first_k = slice * SPAN; first_k < (IS_IDLE(first_row) ? 0 : K); first_k += SUBGROUPS * SPAN) {
    float scale[PARTS], offset[PARTS];
    UNROLL
    for (int p = 0; p < PARTS; ++p) {
      scale[p] = load_scale(weights, n + 16 * p + lane, group_of(first_k));
      offset[p] = -load_zero(weights, n + 16 * p + lane, group_of(first_k)) * scale[p];
    }
    // For one row it is cheaper to scale each span's sum than each weight.
    float unscaled[PARTS] = {0.0f}, span_sum = 0.0f;

    for (int k = first_k; k < first_k + SPAN; k += 16) {
      float input[ROWS];
      const float g = HAS_NORM ? as_float(block_read((global const uint*)gamma + k)) : 1.0f;
      UNROLL
      for (int r = 0; r < ROWS; ++r) {
        const float v = as_float(block_read((global const uint*)INPUT_ROW(first_row + r) + k));
        input[r] = v * g, squares[r] += v * v;
      }
      span_sum += input[0];

      UNROLL
      for (int read = 0; read < STEP_READS; ++read) {
        const uint8 v = read_lines(codes_at(weights, n, k), read);
        const uint codes[8] = {v.s0, v.s1, v.s2, v.s3, v.s4, v.s5, v.s6, v.s7};
        UNROLL
        for (int i = 0; i < 8 * LINE_COLUMNS; ++i) {
          const int element = i / LINE_COLUMNS, nibble = i % LINE_COLUMNS, p = element % PARTS;
          const int column = (8 * read + element) / PARTS * LINE_COLUMNS + nibble;
          const float w = decode(W_BITS == 4 ? codes[element] >> 4 * nibble & 15 : codes[element]);
          if (ROWS == 1) {
            unscaled[p] += subgroup_get_float(input[0], column) * w;
          } else {
            UNROLL
            for (int r = 0; r < ROWS; ++r)
              sums[r][p] += subgroup_get_float(input[r], column) * (w * scale[p] + offset[p]);
          }
        }
      }
    }

    if (ROWS == 1) {
      span_sum = subgroup_sum(span_sum);
      UNROLL
      for (int p = 0; p < PARTS; ++p) sums[0][p] += unscaled[p] * scale[p] + span_sum * offset[p];
    }
  }

  UNROLL
  for (int r = 0; r < ROWS; ++r) {
    UNROLL
    for (int p = 0; p < PARTS; ++p) partial[slice][r][16 * p + lane] = sums[r][p];
    const float total = HAS_NORM ? subgroup_sum(squares[r]) : 0.0f;
    if (lane == 0) partial_squares[slice][r] = total;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = get_local_id(0); i < ROWS * W_TILE / 2; i += GROUP_SIZE) {
    const int r = i / (W_TILE / 2), pair = i % (W_TILE / 2);
    float2 total = 0.0f;
    float total_squares = 0.0f;
    for (int s = 0; s < SUBGROUPS; ++s) total += vload2(pair, partial[s][r]), total_squares += partial_squares[s][r];
    FINISH_PAIR(first_row + r, first_n + 2 * pair, total * norm_factor(total_squares));
  }
}
