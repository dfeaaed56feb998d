// What the parts of decoder_persistent_mma share: a layer's buffers, and the sizes of its four products.
#pragma once
#include "exchange.h"
#include "kv_pages.h"

#define QKV 0
#define ATTENTION_OUTPUT 1
#define GATE_UP 2
#define DOWN 3

// In the order of the kernel's arguments. Absent ones are null.
typedef struct {
  global const uchar* weights[4];
  global const float *biases[4], *gammas[2], *q_gamma, *k_gamma;
  global Cached *k_cache, *v_cache;
} Layer;

// A job is `job_tiles` tiles, and goes to one work-group.
typedef struct {
  int tiles, groups, job_tiles, scales_at, zeros_at;
  // Where its vectors lie in the exchange.
  int input_at, output_at;
  float epsilon;
} Matrix;

constant Matrix matrices[4] = {MATRICES};

INLINE uint tag_of(int layer) { return layer & 1; }
