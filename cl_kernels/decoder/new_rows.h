// The first part of an attention job: it receives the KV head's queries and the new keys and values, normalises and
// rotates them, and appends to the cache. Every work-group waits for this, so all else that it reads from global memory
// is loaded before the wait, and the new rows reach the walk through local memory.
//
// A few lanes take one vector, each with two quads of it: those that RoPE turns into each other.
#pragma once
#include "attention_rows.h"

#define VECTOR_LANES (D <= 32 ? 4 : D <= 64 ? 8 : D <= 128 ? 16 : 32)
#ifndef ROTARY_DIM
#define ROTARY_DIM 0
#endif
#ifndef V_EPSILON
#define V_EPSILON -1.0f
#endif

// The key and the value of the job's token, then those of the token before it, and so on, as the pages hold them.
typedef struct __attribute__((aligned(16))) {
  KvPiece pieces[2 * ROWS][D / 8];
  float scales[2 * ROWS];
} NewRows;

INLINE uint2 quad_halves(float4 x, float scale) {
  x *= power_of_two(-exponent_of(scale));
  return (uint2)(pack_half2(x.x, x.y), pack_half2(x.z, x.w));
}

#if KV_BYTES == 2
typedef uint2 CachedQuad;
#define cached_quad quad_halves
#else
typedef uchar4 CachedQuad;
INLINE CachedQuad cached_quad(float4 x, float scale) {
  return convert_uchar4((float4)(cache_element(x.x, scale), cache_element(x.y, scale), cache_element(x.z, scale),
                                 cache_element(x.w, scale)));
}
#endif

INLINE float8 quads_at(global const float* from, int2 quads) {
  return (float8)(((global const float4*)from)[quads.x], ((global const float4*)from)[quads.y]);
}

INLINE float largest_of_quad(float4 x) {
  return fmax(fmax(cache_magnitude(x.x), cache_magnitude(x.y)), fmax(cache_magnitude(x.z), cache_magnitude(x.w)));
}

// `vector` counts the queries, and then the rows of NewRows.
INLINE void take_vector(Stage stage, const Head* h, local const RowKeys* keys, int row, int vector,
                        local AttentionMemory* memory, local NewRows* fresh) {
  constant AttentionKind* kind = attention_kinds + kind_of(stage);
  const int lane = subgroup_lane() % VECTOR_LANES, piece = min(lane, D / 8 - 1), own = max(vector - GROUP, 0);
  const bool is_query = vector < GROUP, is_value = own % 2;
  const int2 quads = 8 * piece < ROTARY_DIM ? (int2)(piece, piece + ROTARY_DIM / 8) : (int2)(2 * piece, 2 * piece + 1);
  const int back = ROWS == 1 ? 0 : own / 2, distance = ROWS == 1 ? 0 : rows_back(keys, back);

  const float epsilon = is_query ? Q_EPSILON : is_value ? V_EPSILON : K_EPSILON;
  global const float *q_gamma = buffer_of(stage, Q_GAMMA_INPUT), *k_gamma = buffer_of(stage, K_GAMMA_INPUT);
  global const float *all_cosines = buffer_of(stage, COSINES_INPUT), *all_sines = buffer_of(stage, SINES_INPUT);
  const bool turns = 8 * piece < ROTARY_DIM && !is_value;
  const int angles = h->geometry.rotation.start - distance * kind->rotation_token;
  float8 gamma = 1.0f, cosines = 1.0f, sines = 0.0f;
  if (epsilon >= 0.0f && !is_value) gamma = quads_at(is_query ? q_gamma : k_gamma, quads);
  if (turns) cosines = quads_at(all_cosines + angles, quads), sines = quads_at(all_sines + angles, quads);
  const int page = is_query ? 0 : page_at(h->pages, h->past - back);

  const Channel q = channel_of(stage, Q_INPUT), k = channel_of(stage, Q_INPUT + 1), v = channel_of(stage, Q_INPUT + 2);
  Channel from = is_query ? q : is_value ? v : k;
  const int which = is_query ? 0 : 1 + is_value;
  from.at += (row - distance) * kind->widths[which] + kind->starts[which] +
             (is_query ? h->kv_head * GROUP + vector : h->kv_head) * D;
  float4 x[2];
  RECEIVE(x, 2, from, i, 4 * (i == 0 ? quads.x : quads.y));

  float8 y = (float8)(untagged(from, x[0]), untagged(from, x[1]));
  float squares = lane == piece ? dot(y.lo, y.lo) + dot(y.hi, y.hi) : 0.0f;
  y *= gamma;
  if (turns) y = y * cosines + (float8)(-y.hi, y.lo) * sines;
  float largest = fmax(largest_of_quad(y.lo), largest_of_quad(y.hi));
  UNROLL
  for (int mask = 1; mask < VECTOR_LANES; mask *= 2) {
    largest = fmax(largest, subgroup_xor(largest, mask));
    if (Q_EPSILON >= 0.0f || K_EPSILON >= 0.0f || V_EPSILON >= 0.0f) squares += subgroup_xor(squares, mask);
  }
  const float factor = epsilon >= 0.0f ? rsqrt(squares * (1.0f / D) + epsilon) : 1.0f;
  y *= factor, largest *= factor;

  if (is_query) {
    const float scale = power_of_two(f16_exponent(largest));
    local uint2* to = (local uint2*)memory->queries[vector];
    to[quads.x] = quad_halves(y.lo, scale), to[quads.y] = quad_halves(y.hi, scale);
    memory->query_scales[vector] = scale * kind->scale;
  } else {
    const float scale = cache_scale(largest);
    const KvRow cached = kv_row(is_value ? h->v : h->k, D, page, h->past - back, h->kv_head);
    local CachedQuad* near = (local CachedQuad*)fresh->pieces[own];
    global CachedQuad* far = (global CachedQuad*)cached.elements;
    far[quads.x] = near[quads.x] = cached_quad(y.lo, scale), far[quads.y] = near[quads.y] = cached_quad(y.hi, scale);
    *cached.scale = fresh->scales[own] = scale;
  }
}

// The first tile was loaded before its new rows were written.
INLINE void mend_first_tile(const Head* h, int earlier, Walk* walk, local const NewRows* fresh) {
  if (walk->first >= walk->end || walk->first + 16 <= h->past - earlier) return;
  const int g = subgroup_lane() / 4, t = subgroup_lane() % 4;
  UNROLL
  for (int side = 0; side < 2; ++side) {
    const int back = h->past - min(walk->first + 8 * side + g, walk->end - 1);
    UNROLL
    for (int i = 0; i < D / 32; ++i) {
      if (back <= earlier) walk->keys.pieces[side][i] = fresh->pieces[2 * back][4 * i + t];
    }
  }
  UNROLL
  for (int j = 0; j < 4; ++j) {
    const int back = h->past - min(walk->first + lane_key(j), walk->end - 1);
    if (back > earlier) continue;
    walk->keys.scales[j] = fresh->scales[2 * back], walk->keys.value_scales[j] = fresh->scales[2 * back + 1];
    local const Cached* value = (local const Cached*)fresh->pieces[2 * back + 1];
    UNROLL
    for (int i = 0; i < STEPS; i += RUN)
      walk->values.runs[j][i / RUN] = *(local const ValueRun*)(value + 2 * value_word(g, i));
  }
}

// Lanes without a vector of their own repeat the last, and store the same bits.
INLINE void take_new_rows(Stage stage, const Head* h, local const RowKeys* keys, int row, Walk* walk,
                          local AttentionMemory* memory, local NewRows* fresh) {
  const int earlier = ROWS == 1 ? 0 : keys->earlier;
  const int vectors = GROUP + (walk->end > h->past - earlier && h->keys > 0 ? 2 * (earlier + 1) : 0);
  KEEP_LOOP
  for (int first = subgroup_index() * (32 / VECTOR_LANES); first < vectors; first += WORKERS / VECTOR_LANES)
    take_vector(stage, h, keys, row, min(first + subgroup_lane() / VECTOR_LANES, vectors - 1), memory, fresh);
  workers_barrier();
  mend_first_tile(h, earlier, walk, fresh);
}
