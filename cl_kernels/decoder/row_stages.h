// The stages that read no matrix: an RMSNorm that no product has taken in, and elementwise expressions.
#pragma once
#include "functions.h"
#include "stages.h"

#ifdef NORM_KINDS

#define NORM_WEIGHT_INPUT 1
#define NORM_RESIDUAL_INPUT 2

// As in rms_norm.h. An item holds NORM_QUADS vectors of the widest row.
typedef struct {
  int width, adds_before, adds_after;
  float epsilon, weight_offset;
} NormKind;

constant NormKind norm_kinds[] = {NORM_KINDS};

INLINE int quad_at(constant NormKind* kind, int i) {
  return min(4 * (i * WORKERS + (int)get_local_id(0)), kind->width - 4);
}
INLINE bool has_quad(constant NormKind* kind, int i) { return 4 * (i * WORKERS + get_local_id(0)) < kind->width; }

// A job is a row. `shared` holds SUBGROUPS floats.
INLINE void run_norm(Stage stage, Residents place, local float* shared) {
  constant NormKind* kind = norm_kinds + kind_of(stage);
  FOR_JOBS(row, place, ROWS) {
    const Channel input = channel_of(stage, 0), residual = channel_of(stage, NORM_RESIDUAL_INPUT);
    const Channel output = channel_of(stage, OUTPUT_BUFFER), sum = channel_of(stage, SECOND_OUTPUT_BUFFER);
    global const float* weight = buffer_of(stage, NORM_WEIGHT_INPUT);
    const int first = row * kind->width;
    float4 x[NORM_QUADS], addends[NORM_QUADS], weights[NORM_QUADS];
    UNROLL
    for (int i = 0; i < NORM_QUADS; ++i)
      weights[i] = *(global const float4*)(weight + quad_at(kind, i)), addends[i] = 0.0f;
    if (residual.at) RECEIVE(addends, NORM_QUADS, residual, i, first + quad_at(kind, i));
    RECEIVE(x, NORM_QUADS, input, i, first + quad_at(kind, i));
    float squares = 0.0f;
    UNROLL
    for (int i = 0; i < NORM_QUADS; ++i) {
      addends[i] = untagged(residual, addends[i]);
      x[i] = untagged(input, x[i]) + (kind->adds_before ? addends[i] : 0.0f);
      if (has_quad(kind, i)) squares += dot(x[i], x[i]);
    }
    squares = subgroup_sum(squares);
    if (subgroup_lane() == 0) shared[subgroup_index()] = squares;
    workers_barrier();
    squares = 0.0f;
    UNROLL
    for (int warp = 0; warp < SUBGROUPS; ++warp) squares += shared[warp];
    const float factor = rsqrt(squares / kind->width + kind->epsilon);
    UNROLL
    for (int i = 0; i < NORM_QUADS; ++i) {
      if (!has_quad(kind, i)) continue;
      const float4 y = x[i] * factor * (kind->weight_offset + weights[i]);
      send4_to(output, first + quad_at(kind, i), kind->adds_after ? y + addends[i] : y);
      if (kind->adds_before) send4_to(sum, first + quad_at(kind, i), x[i]);
    }
    workers_barrier();
  }
}

#endif

#ifdef ELTWISE_KINDS

// An input is broadcast along an axis whose stride is 0.
typedef struct {
  int width, inputs, row_strides[4], column_strides[4];
} EltwiseKind;

constant EltwiseKind eltwise_kinds[] = {ELTWISE_KINDS};

// EXPRESSIONS has a case for each kind, with the statements of eltwise.cl.
INLINE float evaluate(int kind, const float* inputs) {
#define INPUT(j) inputs[j]
  switch (kind) { EXPRESSIONS }
#undef INPUT
  return 0.0f;
}

// An item takes a column of all rows.
INLINE void run_eltwise(Stage stage, Residents place) {
  const int number = kind_of(stage);
  constant EltwiseKind* kind = eltwise_kinds + number;
  FOR_JOBS(job, place, CEIL_DIV(kind->width, WORKERS)) {
    const int column = job * WORKERS + get_local_id(0), clamped = min(column, kind->width - 1);
    const Channel output = channel_of(stage, OUTPUT_BUFFER);
    float values[ROWS][4];
    UNROLL
    for (int j = 0; j < 4; ++j) {
      if (j >= kind->inputs) continue;
      const Channel input = channel_of(stage, j);
      const int first = clamped * kind->column_strides[j], stride = kind->row_strides[j];
      uint seen[ROWS];
      // Once one row has come the others nearly have, and their loads can go together.
      if (ROWS > 1) word_together(input, first, ~input.tag);
      UNROLL
      for (int row = 0; row < ROWS; ++row) seen[row] = look_at(input, first + row * stride);
      UNROLL
      for (int row = 0; row < ROWS; ++row) values[row][j] = word_together(input, first + row * stride, seen[row]);
    }
    UNROLL
    for (int row = 0; row < ROWS; ++row) {
      if (column < kind->width) send_to(output, row * kind->width + column, evaluate(number, values[row]));
    }
    workers_barrier();
  }
}

#endif
