// The kinds of product in a region, and how their weights are cut up.
//
// A tile is 16 outputs. A job is `job_tiles` tiles and one of the `splits` ranges of K, and goes to one work-group. It
// comes in rounds, each of `round_tiles` tiles and one of the `turns` stretches of the range. Of a stretch each warp
// takes a piece, always the same, so it keeps those columns of x in registers. A unit is 32 columns.
//
// A product by expert is a product of one row for each of its `copies`, the output rows.
#pragma once
#include "stages.h"

#define INTEGER_CODES 0
#define NF4_CODES 1
#define F16_CODES 2
#define BF16_CODES 3
#define F32_CODES 4
#define E2M1_CODES 5
#define E4M3_CODES 6

// kernel_selector/decoder/product_cut.hpp, field for field.
typedef struct {
  int n, k, tiles, columns, group, groups;
  int codes, bits, flip, scale_bytes, zero_bytes;
  // The tiles that an osv layout stores together; 0 for the mma layout.
  int band_tiles;
  long all_tiles, scales_at, zeros_at;
  float zero, epsilon;
  // The arguments of clamp_gate; a slope of 0 for none.
  float limit, slope, offset;
  int gated, rows, copies, copies_of_row;
  // Whether x becomes fixed point, with one scale for `span` columns. Else the product is in tf32.
  int fixed, span, in_flight;
  int piece, turns, range, splits, job_tiles, round_tiles, batch_tiles;
  // Of a round: the most columns and groups that a tile has in it, where its tables start, and its size.
  int round_columns, round_groups, round_scales_at, round_zeros_at, round_bytes;
} Matrix;

constant Matrix matrices[] = {MATRICES};

typedef struct {
  int copy, split;
  int first_tile, end_tile, first_column, end_column;
} Job;

INLINE int jobs_of_copy(constant Matrix* m) { return CEIL_DIV(m->tiles, m->job_tiles); }
INLINE int job_count(constant Matrix* m) { return m->copies * jobs_of_copy(m) * m->splits; }

INLINE Job job_at(constant Matrix* m, uint index) {
  const int split = index % m->splits, tile = index / m->splits % jobs_of_copy(m) * m->job_tiles;
  const Job job = {
      index / m->splits / jobs_of_copy(m), split, tile, min(tile + m->job_tiles, m->tiles), split * m->range,
      min((split + 1) * m->range, m->k)};
  return job;
}

INLINE int stretch_of(constant Matrix* m) { return SUBGROUPS * m->piece; }

// The scale or zero point of an output of the round, in one of the round's groups, counted in entries.
INLINE int table_index(constant Matrix* m, int tile, int group, int output) {
  return 16 * (m->band_tiles == 0 ? tile * m->round_groups + group : group * m->round_tiles + tile) + output;
}

// The experts that the latest routing stage chose, for each output row of a product by expert.
typedef struct {
  int experts[ROWS * TOP_K];
  float weights[ROWS * TOP_K];
  // How many routing stages have written this.
  volatile int count;
} Routing;
