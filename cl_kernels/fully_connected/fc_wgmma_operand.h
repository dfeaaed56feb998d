// Turns a row of x into a column of fc_tiled_wgmma's B operand: times gamma, and scaled into f16's range.
//
// The operand is [row / WGMMA_N][block], each block as wgmma.h wants it in local memory and padded with zeros to whole
// chunks. A step's even columns come before its odd ones, as in fc_mma.h. `factors` gets what each row's sums must be
// multiplied by. With SCALES_SUMS the odd columns are divided by ODD_FACTOR, and `totals`, [row / WGMMA_N][span][row %
// WGMMA_N], gets the sum of each span's rounded values times CODE_UNIT. For a product by expert, which gathers its
// tiles, 1 takes the place of WGMMA_N in both layouts.
//
// Constants: WGMMA_N, CHUNK_BLOCKS, SPAN, SCALES_SUMS.
#pragma once
#include "arrivals.h"
#include "bulk_copy.h"
#include "fc_mma.h"
#include "wgmma.h"

#define CHUNKS CEIL_DIV(BLOCKS, CHUNK_BLOCKS)
#define OPERAND_BLOCKS (CHUNKS * CHUNK_BLOCKS)
#define OPERAND_BLOCK_VECTORS (8 * WGMMA_N)
#ifdef SORTED_TILE_ROWS
#define GATHERS 1
#else
#define GATHERS 0
#endif
#define ROWS_TOGETHER (GATHERS ? 1 : WGMMA_N)
#define SPANS (64 * CHUNK_BLOCKS / SPAN)

typedef struct {
  global uint4* blocks;
  global float *factors, *totals;
} Operand;

#define ROW_TURNS CEIL_DIV(16 * OPERAND_BLOCKS, WORKERS)
// A row that fits into the registers is read once; a longer one twice, in pieces.
#define PIECE_TURNS (ROW_TURNS <= (GROUP_SIZE <= 512 ? 20 : 10) ? ROW_TURNS : 8)
#define PIECES CEIL_DIV(ROW_TURNS, PIECE_TURNS)

// The four columns that this lane takes in a turn.
INLINE uint quad_of(int piece, int turn) { return (piece * PIECE_TURNS + turn) * WORKERS + get_local_id(0); }

// Gives the sum of the squares of x.
INLINE float load_piece(global const float* restrict input, global const float* restrict gamma, int piece, float4* v) {
  float squares = 0.0f;
  UNROLL
  for (int turn = 0; turn < PIECE_TURNS; ++turn) {
    v[turn] = load_four(input, 4 * quad_of(piece, turn));
    squares += dot(v[turn], v[turn]);
    if (HAS_NORM) v[turn] *= load_four(gamma, 4 * quad_of(piece, turn));
  }
  return squares;
}

// Each kind of shuffle runs for all turns together, so that their latencies overlap.
INLINE void store_piece(Operand operand, size_t row, int piece, const float4* v, float scale) {
  const float odd_factor = SCALES_SUMS ? ODD_FACTOR : 1;
  const uint odd = get_local_id(0) % 2;
  uint2 words[PIECE_TURNS];
  float totals[PIECE_TURNS];
  UNROLL
  for (int turn = 0; turn < PIECE_TURNS; ++turn) {
    const float4 scaled = v[turn] * scale;
    const uint evens = pack_half2(scaled.x, scaled.z);
    const uint odds = pack_half2(scaled.y * (1 / odd_factor), scaled.w * (1 / odd_factor));
    totals[turn] = widen_f16(evens) + widen_f16(evens >> 16) + odd_factor * (widen_f16(odds) + widen_f16(odds >> 16));
    // Neighbours trade words, so that a warp's store fills whole sectors.
    const uint traded = as_uint(subgroup_xor(as_float(odd ? evens : odds), 1));
    words[turn] = odd ? (uint2)(traded, odds) : (uint2)(evens, traded);
  }
  UNROLL
  for (int mask = SCALES_SUMS ? SPAN / 8 : 0; mask > 0; mask /= 2) {
    UNROLL
    for (int turn = 0; turn < PIECE_TURNS; ++turn) totals[turn] += subgroup_xor(totals[turn], mask);
  }
  const size_t tile = row / ROWS_TOGETHER;
  const int column = row % ROWS_TOGETHER;
  UNROLL
  for (int turn = 0; turn < PIECE_TURNS; ++turn) {
    const uint quad = quad_of(piece, turn);
    if (quad >= 16 * OPERAND_BLOCKS) continue;
    global uint4* block = operand.blocks + (tile * OPERAND_BLOCKS + quad / 16) * 8 * ROWS_TOGETHER;
    ((global uint2*)(block + swizzled(column, quad % 16 / 4 * 2 + odd)))[quad / 2 % 2] = words[turn];
    if (SCALES_SUMS && quad % (SPAN / 4) == 0)
      operand.totals[(tile * CHUNKS * SPANS + quad / (SPAN / 4)) * ROWS_TOGETHER + column] = totals[turn] * CODE_UNIT;
  }
}

// All workers call it. `shared` holds SUBGROUPS pairs, and is free again after the next barrier.
INLINE void prepare_row(global const float* restrict x, global const float* restrict gamma, Operand operand, size_t row,
                        local float2* shared) {
  global const float* input = x + row * K;
  float4 v[PIECE_TURNS];
  float largest = 0.0f, squares = 0.0f;
  KEEP_LOOP
  for (int piece = 0; piece < PIECES; ++piece) {
    squares += load_piece(input, gamma, piece, v);
    UNROLL
    for (int turn = 0; turn < PIECE_TURNS; ++turn) largest = fmax(largest, largest_magnitude(v[turn]));
  }
  const float2 of_warp = (float2)(warp_largest(largest), HAS_NORM ? subgroup_sum(squares) : 0.0f);
  if (subgroup_lane() == 0) shared[subgroup_index()] = of_warp;
  workers_barrier();
  const float2 of_warps = subgroup_lane() < SUBGROUPS ? shared[subgroup_lane()] : 0.0f;
  const int exponent = exponent_of(warp_largest(of_warps.x)) - OPERAND_EXPONENT;
  if (HAS_NORM) squares = subgroup_sum(of_warps.y);
  if (get_local_id(0) == 0) operand.factors[row] = power_of_two(exponent) * norm_factor(squares);
  KEEP_LOOP
  for (int piece = 0; piece < PIECES; ++piece) {
    if (PIECES > 1) load_piece(input, gamma, piece, v);
    store_piece(operand, row, piece, v, power_of_two(-exponent));
  }
}

// In place of a launch of their own, the rows can be prepared by the kernel that reads them. They go by ticket to
// whichever work-groups are running, so nobody waits for one that has not started. Each of these counters is raised
// once for each row and for each work-group, and is then 0 again.
typedef struct {
  uint tickets, prepared;
} RowCounters;

INLINE uint raise_counter(global uint* counter, int rows) {
  const uint before = atomic_inc(counter);
  if (before == rows + get_num_groups(0) - 1) publish(counter, 0);
  return before;
}

// All workers call it, once `ticket` holds the work-group's first.
INLINE void prepare_rows(global const float* restrict x, global const float* restrict gamma, Operand operand, int rows,
                         global RowCounters* counters, local uint* ticket, local float2* shared) {
  for (uint row; (row = warp_largest_uint(*ticket)) < rows;) {
    prepare_row(x, gamma, operand, row, shared);
    fence_before_bulk_copies();
    workers_barrier();
    if (get_local_id(0) == 0) *ticket = raise_counter(&counters->tickets, rows);
    if (get_local_id(0) == 32) count_arrival(&counters->prepared, UINT_MAX);
    workers_barrier();
  }
}

// One lane of each work-group calls it, and later raises `prepared`.
INLINE void await_rows(global RowCounters* counters, int rows) {
  KEEP_LOOP
  for (uint trips = 0; read_arrivals(&counters->prepared) < rows;) count_trip(&trips);
  fence_before_bulk_copies();
}
