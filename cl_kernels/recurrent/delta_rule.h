// The gated delta rule of Gated DeltaNet. Each head has a state S of [KEY_DIM][VALUE_DIM], and for each token:
//
//   q, k are scaled to unit length, and q by QUERY_SCALE
//   S = S * exp(rate * softplus(a + bias))
//   S = S + k (sigmoid(b) * (v - S'k))'
//   y = RMSNorm(S'q) * gamma * silu(z)
//
// `columns` has, for each of the six operands in turn, each head's first column. `decays` has the heads' rates, and
// then their biases. y is [rows][HEADS][VALUE_DIM]. Constants: HEADS, KEY_DIM, VALUE_DIM, SLOT_FLOATS, QUERY_SCALE,
// LENGTH_EPSILON, NORM_EPSILON.
#pragma once
#include "step_runs.h"

typedef struct {
  Columns q, k, v, a, b, z;
} Sources;

enum { q_columns, k_columns, v_columns, a_columns, b_columns, z_columns };

#define DELTA_RULE_ARGUMENTS                                                                                         \
  global const float *q, global const float *k, global const float *v, global const float *a, global const float *b, \
      global const float *z, global const int *columns, global const float *decays, global const float *gamma,       \
      global float *states, global const int *step, global float *y, Sources sources, int kinds

// The elements of `head` in a row of an operand.
#define HEAD_OF(operand, row) (row_in(operand, sources.operand, row) + columns[operand##_columns * HEADS + head])
#define OUTPUT_OF(row) (y + ((size_t)(row)*HEADS + head) * VALUE_DIM)
#define STATE_IN(slot) (states + (size_t)(slot)*SLOT_FLOATS + head * (KEY_DIM * VALUE_DIM))

#define DECAY_OF(row) decay_from(*HEAD_OF(a, row) + decays[HEADS + head], decays[head])
#define STRENGTH_OF(row) (1.0f / (1.0f + exp(-*HEAD_OF(b, row))))
#define GATED(normalised, gate) ((normalised) * (gate) / (1.0f + exp(-(gate))))

INLINE float decay_from(float x, float rate) { return exp(rate * ((x > 0.0f ? x : 0.0f) + log1p(exp(-fabs(x))))); }
INLINE float inverse_length(float squares) { return rsqrt(squares + LENGTH_EPSILON); }
INLINE float norm_factor(float squares) { return rsqrt(squares / VALUE_DIM + NORM_EPSILON); }
