// What the code of every kind of product shares: who holds which part of x, and how the sums become outputs.
//
// The eight columns of the tensor cores' B operand are four slots of two. A slot holds one span of one row, so with
// fewer than four rows a set of several spans shares the columns, and each is zero outside its own. Lanes 8s to 8s + 7
// load slot s, 32 columns at a time, and the lanes with t = s get its sums. More than four rows take a second pass.
#pragma once
#include "functions.h"
#include "weight_ring.h"

#define X_INPUT 0
#define WEIGHTS_INPUT 1
#define GAMMA_INPUT 2
#define BIAS_INPUT 3
#define RESIDUAL_INPUT 4

// Each warp's sums for a batch of tiles, as its lanes hold them. A warp then finishes one pass of one tile, while the
// others may go on to the next batch.
typedef struct {
  float2 sums[2][SUBGROUPS][BATCH_SHEETS][32];
  float squares[SUBGROUPS][8];
} ProductMemory;

INLINE int passes_of(constant Matrix* m) { return CEIL_DIV(m->rows, 4); }
INLINE int rows_of_pass(constant Matrix* m) { return m->rows > 2 ? 4 : m->rows; }
INLINE int spans_of_set(constant Matrix* m) { return 4 / rows_of_pass(m); }
INLINE int units_of_span(constant Matrix* m) { return m->span / 32; }
INLINE int units_of_set(constant Matrix* m) { return spans_of_set(m) * units_of_span(m); }
INLINE int sets_of_piece(constant Matrix* m) { return CEIL_DIV(m->piece / 32, units_of_set(m)); }

// A part is what a warp holds of x for one pass of one set of one turn.
INLINE int part_count(constant Matrix* m) { return m->turns * sets_of_piece(m) * passes_of(m); }
INLINE int part_of(constant Matrix* m, int turn, int set, int pass) {
  return (turn * sets_of_piece(m) + set) * passes_of(m) + pass;
}

INLINE int row_in(constant Matrix* m, int part, uint slot) { return part % passes_of(m) * 4 + slot % rows_of_pass(m); }

// Where a slot's span starts in the warp's piece.
INLINE int span_in(constant Matrix* m, int part, uint slot) {
  return (part / passes_of(m) % sets_of_piece(m) * spans_of_set(m) + slot / rows_of_pass(m)) * m->span;
}

INLINE int piece_start(constant Matrix* m, Job job, int turn) {
  return job.first_column + turn * stretch_of(m) + subgroup_index() * m->piece;
}

// Whether the slot whose sums this lane gets has any columns.
INLINE bool is_filled(constant Matrix* m, Job job, int part) {
  const int in_piece = span_in(m, part, subgroup_lane() % 4), turn = part / (passes_of(m) * sets_of_piece(m));
  return in_piece < m->piece && piece_start(m, job, turn) + in_piece < job.end_column;
}

// A lane loads units_of_span vectors for each part. They lie at constant distances from its first, in gamma and in x.
INLINE int first_column_of_lane(constant Matrix* m, Job job) {
  return piece_start(m, job, 0) + span_in(m, 0, subgroup_lane() / 8) + subgroup_lane() % 8 * 4;
}

INLINE int first_row_of_lane(constant Matrix* m, Job job) {
  return m->copies_of_row > 0 ? (uint)job.copy / m->copies_of_row : row_in(m, 0, subgroup_lane() / 8);
}

INLINE int column_distance(constant Matrix* m, int vector) {
  const int part = vector / units_of_span(m), turn = part / (passes_of(m) * sets_of_piece(m));
  return turn * stretch_of(m) + span_in(m, part, 0) + vector % units_of_span(m) * 32;
}

INLINE int x_distance(constant Matrix* m, int vector) {
  return row_in(m, vector / units_of_span(m), 0) * m->k + column_distance(m, vector);
}

INLINE bool has_column(constant Matrix* m, Job job, int vector) {
  const int part = vector / units_of_span(m);
  const bool in_piece = span_in(m, part, 3) < m->piece || span_in(m, part, subgroup_lane() / 8) < m->piece;
  // Where every lane of every job has it, its load needs no condition.
  const int furthest = (SUBGROUPS - 1) * m->piece + span_in(m, 0, 3) + column_distance(m, vector);
  const bool in_range = furthest < m->k - (m->splits - 1) * m->range ||
                        column_distance(m, vector) < job.end_column - first_column_of_lane(m, job);
  return part < part_count(m) && in_piece && in_range;
}

INLINE bool has_vector(constant Matrix* m, Job job, int vector) {
  const int part = vector / units_of_span(m);
  return has_column(m, job, vector) && (row_in(m, part, 3) < m->rows || row_in(m, part, subgroup_lane() / 8) < m->rows);
}

INLINE int expert_of(constant Matrix* m, Job job, local const Routing* routing) {
  return m->copies_of_row > 0 ? routing->experts[job.copy] : 0;
}

INLINE void store_squares(constant Matrix* m, local ProductMemory* memory, int pass, float squares) {
  squares += subgroup_xor(squares, 1), squares += subgroup_xor(squares, 2), squares += subgroup_xor(squares, 4);
  if (m->rows == 1) squares += subgroup_xor(squares, 8);
  if (m->rows <= 2) squares += subgroup_xor(squares, 16);
  if (subgroup_lane() % 8 == 0) memory->squares[subgroup_index()][4 * pass + subgroup_lane() / 8] = squares;
}

// Two neighbouring outputs of one row, which one item finishes. Their addends load while it waits for the sums.
typedef struct {
  bool exists;
  // The output row, and the first of the two sums.
  int row, n;
  float2 bias;
  uint2 residual;
} Pair;

INLINE int pairs_of_row(constant Matrix* m) { return CEIL_DIV(m->n, 2); }
INLINE int pair_count(constant Matrix* m) { return m->copies * m->rows * pairs_of_row(m); }
INLINE int width_of(constant Matrix* m) { return m->gated ? m->n / 2 : m->n; }
INLINE int output_index(constant Matrix* m, Pair pair) { return pair.row * width_of(m) + (pair.n >> m->gated); }
INLINE bool has_second(constant Matrix* m, Pair pair) { return !m->gated && (m->n % 2 == 0 || pair.n + 1 < m->n); }

INLINE int partial_index(constant Matrix* m, Pair pair, int split) {
  return 4 * (split * pair_count(m) + pair.row * pairs_of_row(m) + pair.n / 2);
}

INLINE int row_to_finish(constant Matrix* m) { return row_in(m, subgroup_index(), subgroup_lane() % 4); }

INLINE Pair pair_in_batch(constant Matrix* m, Job job, int first_tile) {
  const int tile = subgroup_index() / passes_of(m), n = 16 * (first_tile + tile) + subgroup_lane() / 4 * 2;
  const bool has_row = subgroup_lane() % 4 < rows_of_pass(m) && row_to_finish(m) < m->rows;
  return (Pair){has_row && tile < m->batch_tiles && n < min(16 * job.end_tile, m->n), job.copy + row_to_finish(m), n};
}

INLINE Pair with_addends(constant Matrix* m, Pair pair, global const float* bias, Channel residual,
                         local const Routing* routing) {
  if (pair.exists && bias && m->copies_of_row > 0) bias += (size_t)routing->experts[pair.row] * m->n;
  if (pair.exists && bias) pair.bias = (float2)(bias[pair.n], bias[min(pair.n + 1, m->n - 1)]);
  if (pair.exists && residual.at) {
    pair.residual.x = look_at(residual, output_index(m, pair));
    if (has_second(m, pair)) pair.residual.y = look_at(residual, output_index(m, pair) + 1);
  }
  return pair;
}

// For a whole warp: a pair's two sums over the job's columns, and the sum of the squares of its row there.
INLINE float4 gather_sums(constant Matrix* m, local const ProductMemory* memory, int buffer) {
  float4 sums = 0.0f;
  UNROLL
  for (int warp = 0; warp < SUBGROUPS; ++warp) {
    sums.lo += memory->sums[buffer][warp][min(subgroup_index(), BATCH_SHEETS - 1)][subgroup_lane()];
    if (m->epsilon >= 0.0f) sums.z += memory->squares[warp][row_to_finish(m)];
  }
  if (m->rows == 1) sums.lo += (float2)(subgroup_xor(sums.x, 1), subgroup_xor(sums.y, 1));
  if (m->rows <= 2) sums.lo += (float2)(subgroup_xor(sums.x, 2), subgroup_xor(sums.y, 2));
  return sums;
}

INLINE float activate(int kind, float a) { return ACTIVATIONS; }

// For a whole warp. Without a residual the words are 0, and have no tags.
INLINE float2 residual_of(constant Matrix* m, Pair pair, Channel residual) {
  const int index = output_index(m, pair);
  const bool has_both = pair.exists && has_second(m, pair);
  uint2 seen = pair.residual;
  for (uint trips = 0;; count_trip(&trips)) {
    const uint2 late = (seen ^ residual.tag) & residual.mask;
    if (!warp_any((pair.exists && late.x) || (has_both && late.y))) return as_float2(seen & ~residual.mask);
    if (pair.exists) seen.x = look_at(residual, index);
    if (has_both) seen.y = look_at(residual, index + 1);
  }
}

INLINE void finish_pair(int kind, Pair pair, float4 sums, float2 residual, Channel output) {
  constant Matrix* m = matrices + kind;
  const int index = output_index(m, pair);
  if (m->epsilon >= 0.0f) sums *= rsqrt(sums.z * (1.0f / m->k) + m->epsilon);
  sums.lo += pair.bias;
  if (m->slope != 0.0f) sums.lo = clamp_gate(sums.lo, m->limit, m->slope, m->offset);
  send_to(output, index, activate(kind, sums.x) * (m->gated ? sums.y : 1.0f) + residual.x);
  if (has_second(m, pair)) send_to(output, index + 1, activate(kind, sums.y) + residual.y);
}
