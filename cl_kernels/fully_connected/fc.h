// What all fully connected kernels share: their arguments, and the operations fused before and after the product.
//
//   y = residual + activation(norm(x) * W^T + bias)
//
// Constants: N, K, and where present NORM_EPSILON, HAS_BIAS, ACTIVATION(a), GATED, GATE_CLAMP and HAS_RESIDUAL. With
// GATED, W's rows alternate between gate and up, and y has N / 2 columns. The norm is RMSNorm: kernels multiply x by
// gamma as they load it, and the finished sum by norm_factor.
#pragma once
#include "fc_rows.h"
#include "functions.h"
#include "weights.h"

#define FC_ARGUMENTS                                                                                                \
  global const float *restrict x, global const uchar *restrict weights, global const float *restrict gamma,         \
      global const float *restrict bias, global const float *restrict residual, global const int *restrict experts, \
      global float *restrict y, int rows

#ifdef NORM_EPSILON
#define HAS_NORM 1
#define GAMMA(k) gamma[k]
INLINE float norm_factor(float squares) { return 1.0f / sqrt(squares / K + NORM_EPSILON); }
#else
#define HAS_NORM 0
#define GAMMA(k) 1.0f
INLINE float norm_factor(float squares) { return 1.0f; }
#endif

#ifndef ACTIVATION
#define ACTIVATION(a) (a)
#endif

INLINE float gated(float2 sums) {
#ifdef GATE_CLAMP
  sums = clamp_gate(sums, GATE_CLAMP);
#endif
  return ACTIVATION(sums.x) * sums.y;
}

// The bias and residual of the sums n and n + 1, which a kernel may load long before it has the sums.
typedef struct {
  float2 bias, residual;
} Addends;

INLINE Addends load_addends(global const float* bias, global const float* residual, size_t row, int n) {
  Addends addends = {(float2)0.0f, (float2)0.0f};
  const int next = min(n + 1, N - 1);
#ifdef HAS_BIAS
  addends.bias = (float2)(bias[n], bias[next]);
#endif
#if defined(HAS_RESIDUAL) && defined(GATED)
  addends.residual.x = residual[row * (N / 2) + n / 2];
#elif defined(HAS_RESIDUAL) && N % 2 == 0
  addends.residual = *(global const float2*)(residual + row * N + n);
#elif defined(HAS_RESIDUAL)
  addends.residual = (float2)(residual[row * N + n], residual[row * N + next]);
#endif
  return addends;
}

// The outputs of the sums n and n + 1. With GATED there is only the first.
INLINE float2 outputs_of(float2 sums, Addends addends) {
  sums += addends.bias;
#ifdef GATED
  return (float2)(gated(sums) + addends.residual.x, 0.0f);
#else
  return (float2)(ACTIVATION(sums.x), ACTIVATION(sums.y)) + addends.residual;
#endif
}

// n is even and below N.
INLINE void store_outputs(global float* y, size_t row, int n, float2 outputs) {
#ifdef GATED
  y[row * (N / 2) + n / 2] = outputs.x;
#elif N % 2 == 0
  *(global float2*)(y + row * N + n) = outputs;
#else
  y[row * N + n] = outputs.x;
  if (n + 1 < N) y[row * N + n + 1] = outputs.y;
#endif
}

INLINE void store_sums(global float* y, size_t row, int n, float2 sums, Addends addends) {
  store_outputs(y, row, n, outputs_of(sums, addends));
}

#define ADDENDS_OF(row, n) load_addends(bias + (size_t)EXPERT_OF(row) * N, residual, OUTPUT_ROW(row), n)

#define FINISH_PAIR(row, n, sums) \
  if (HAS_OUTPUT(row) && (n) < N) store_sums(y, OUTPUT_ROW(row), n, sums, ADDENDS_OF(row, n))
