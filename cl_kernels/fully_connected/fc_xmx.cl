// Fully connected on Intel's matrix units, for many rows. It reads an osv layout, and the operand that fc_xmx_operand
// has made of x.
//
// A sub-group takes FRAGMENTS * 8 rows, and two neighbouring outputs in each lane. It dequantizes their weights into
// two B operands in registers, which serve all its rows: a byte of 4-bit codes is exactly one of B's pairs. The
// sub-groups of a work-group take the same rows. SLICES of them take turns at the spans of K (split-K), and are summed
// through local memory. Constants: FRAGMENTS, SLICES, SPAN (a multiple of 16), and those of fc.h.
#define VECTOR 2
#include "fc_osv.h"
#include "xmx.h"

#define OUTPUTS (2 * SUBGROUP_SIZE)
#define STEP_LINES (16 / LINE_COLUMNS)

#if W_BITS == 16
typedef uint Unit;
#define read_unit block_read
#define read_eight_units block_read8
#else
typedef ushort Unit;
#define read_unit block_read_ushort
#define read_eight_units block_read8_ushort
#endif

// This lane's two outputs in each line of a step. `p` is where the sub-group's outputs start, unless they span two
// tiles.
INLINE void read_step(global const uchar* p, uint lines[STEP_LINES]) {
#if W_TILE == OUTPUTS
  UNROLL
  for (int i = 0; i < STEP_LINES; i += 8)
    vstore8(convert_uint8(read_eight_units((global const Unit*)(p + i * LINE_BYTES))), 0, lines + i);
#else
  UNROLL
  for (int i = 0; i < STEP_LINES; ++i) {
    global const Unit* line = (global const Unit*)(p + i * LINE_BYTES);
    lines[i] = W_TILE > OUTPUTS ? read_unit(line) : *line;
  }
#endif
}

// Columns 2 * pair and 2 * pair + 1, of each of the two outputs.
INLINE int2 dequantize(const uint lines[STEP_LINES], int pair, float2 scale, float2 offset) {
  const uint *even = lines + 2 * pair / LINE_COLUMNS, *odd = lines + (2 * pair + 1) / LINE_COLUMNS;
#if W_BITS == 16 && !defined(W_SCALE_TYPE)
  return (int2)((*even & 0xffff) | *odd << 16, *even >> 16 | (*odd & 0xffff0000));
#else
  const float2 first = codes_in(even, 0) * scale + offset, second = codes_in(odd, LINE_COLUMNS - 1) * scale + offset;
  return (int2)(xmx_pair(first.x, second.x), xmx_pair(first.y, second.y));
#endif
}

KERNEL fc_xmx(global const ushort* restrict operand, global const float* restrict factors,
              global const uchar* restrict weights, global const float* restrict bias,
              global const float* restrict residual, global const int* restrict experts, global float* restrict y,
              int rows, float weight_scale) {
  local float2 partial[SUBGROUPS / SLICES][SLICES][8][SUBGROUP_SIZE];
  const int lane = subgroup_lane(), slice = subgroup_index() % SLICES, taker = subgroup_index() / SLICES;
  const int first_row = get_group_id(0) * 8 * FRAGMENTS;
  const int first_n = (get_group_id(1) * (SUBGROUPS / SLICES) + taker) * OUTPUTS;
  if (IS_IDLE(first_row)) return;
  const size_t n = FIRST_WEIGHT_ROW(first_row) + min(first_n + 2 * lane, CEIL_DIV(N, W_TILE) * W_TILE - 2);
  global const uchar* codes = codes_at(weights, W_TILE < OUTPUTS ? n : FIRST_WEIGHT_ROW(first_row) + first_n, 0);
  operand += (size_t)first_row * K;
  XmxSums sums[FRAGMENTS][2];
  UNROLL
  for (int f = 0; f < FRAGMENTS; ++f) sums[f][0].all = sums[f][1].all = 0.0f;

  KEEP_LOOP
  for (int first_k = slice * SPAN; first_k < (first_n < N ? K : 0); first_k += SLICES * SPAN) {
    const StoredTables tables = fetch_tables(weights, n, first_k);
    const float2 scale = scales_in(tables) * weight_scale, offset = -zeros_in(tables) * scale;
    KEEP_LOOP
    for (uint k = first_k; k < first_k + SPAN; k += 16) {
      uint lines[STEP_LINES];
      read_step(codes + (size_t)(k / LINE_COLUMNS) * LINE_BYTES, lines);
      XmxPairs b[2];
      UNROLL
      for (int pair = 0; pair < 8; ++pair) {
        const int2 both = dequantize(lines, pair, scale, offset);
        b[0].at[pair] = both.x, b[1].at[pair] = both.y;
      }
      UNROLL
      for (int f = 0; f < FRAGMENTS; ++f) {
        const XmxA a = xmx_load_a(operand + ((size_t)f * K + k) * 8);
        sums[f][0].all = xmx_multiply(a, b[0].all, sums[f][0].all);
        sums[f][1].all = xmx_multiply(a, b[1].all, sums[f][1].all);
      }
    }
  }

  UNROLL
  for (int f = 0; f < FRAGMENTS; ++f) {
    UNROLL
    for (int m = 0; m < 8; ++m) partial[taker][slice][m][lane] = (float2)(sums[f][0].at[m], sums[f][1].at[m]);
    barrier(CLK_LOCAL_MEM_FENCE);
    KEEP_LOOP
    for (int m = slice; m < 8; m += SLICES) {
      const int row = first_row + 8 * f + m;
      float2 total = 0.0f;
      for (int s = 0; s < SLICES; ++s) total += partial[taker][s][m][lane];
      FINISH_PAIR(row, first_n + 2 * lane, total / weight_scale * factors[row]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
