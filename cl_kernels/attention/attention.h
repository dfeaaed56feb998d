// What all attention kernels share: their arguments, the fused work on new rows, the mask, and split contexts.
//
// Constants: HEADS, KV_HEADS, HEAD_DIM, VALUE_DIM, KV_TYPE, and where they apply:
//   CACHED            keys and values come from a cache [batch][KV_HEADS][capacity][dim] that holds `past` rows, and
//                     then the new ones. An f16 cache is followed by one f32 power of two a row, to multiply it by.
//   APPENDS           this kernel writes the new row itself, there being one; otherwise kv_append has run
//   ROTARY_DIM        queries and new keys are rotated by `cosines` and `sines`
//   Q_EPSILON, K_EPSILON   they are RMS-normalised first
//   CAUSAL, WINDOW    a query sees the keys up to its own, and only the last WINDOW of those
//   PADDING           `mask` is bytes [batch][capacity], 0 for a key that no query sees
//   MASK_TYPE         `mask` is a tensor: f32 is added to the scores, boolean hides where false
// A query that sees no key gives zeros.
//
// A "row" is one query of one head. The GROUP heads that share keys take neighbouring rows.
#pragma once
#include "handover.h"
#include "subgroup.h"

#define GROUP (HEADS / KV_HEADS)

typedef struct {
  long start, batch, head, token;
} Strides;

typedef struct {
  Strides q, k, v, output, rotation, mask;
  long mask_key_stride;
  int queries, keys;
  float scale;
  int unused;
} Geometry;

typedef STORED(KV_TYPE) Cached;
#define SCALED_CACHE (sizeof(Cached) == 2)

// The address space of the queries and of the new keys and values.
#ifndef NEW_ROWS
#define NEW_ROWS global
#endif

// Kernels pass their arguments around in this.
typedef struct {
  NEW_ROWS const float *q, *new_k, *new_v;
  global const float *cosines, *sines, *q_gamma, *k_gamma;
  global const uchar* mask;
  global Cached *k, *v;
  global float *k_scales, *v_scales, *output;
  Geometry geometry;
  int batch, kv_head, past, keys;
} Head;

#define ATTENTION_ARGUMENTS                                                                                            \
  global const float *q, global const float *k, global const float *v, global Cached *k_cache, global Cached *v_cache, \
      global const uchar *mask, global const float *cosines, global const float *sines, global const float *q_gamma,   \
      global const float *k_gamma, global float *output, global float *partials, global uint *counters,                \
      Geometry geometry, int past, int capacity

INLINE long offset_of(Strides s, int batch, int head, int token) {
  return s.start + batch * s.batch + head * s.head + token * s.token;
}

// Completes a head whose `k`, `v` and `mask` are still those of all heads.
INLINE Head locate_head(Head h, int batches, int past, int capacity) {
#ifdef CACHED
  const size_t first = (size_t)(h.batch * KV_HEADS + h.kv_head) * capacity, all = (size_t)batches * KV_HEADS * capacity;
  h.past = past, h.keys = past + h.geometry.queries;
  h.k_scales = (global float*)(h.k + all * HEAD_DIM) + first, h.k += first * HEAD_DIM;
  h.v_scales = (global float*)(h.v + all * VALUE_DIM) + first, h.v += first * VALUE_DIM;
#else
  h.past = 0, h.keys = h.geometry.keys;
  h.k = (global Cached*)h.new_k + offset_of(h.geometry.k, h.batch, h.kv_head, 0);
  h.v = (global Cached*)h.new_v + offset_of(h.geometry.v, h.batch, h.kv_head, 0);
#endif
#ifdef PADDING
  h.mask += (size_t)h.batch * capacity;
#endif
  return h;
}

// Work-groups are numbered (anything, KV head, batch).
#define THIS_HEAD                                                                                               \
  locate_head((Head){q, k, v, cosines, sines, q_gamma, k_gamma, mask, k_cache, v_cache, 0, 0, output, geometry, \
                     get_group_id(2), get_group_id(1)},                                                         \
              get_num_groups(2), past, capacity)

INLINE int head_of(const Head* h, int row) { return h->kv_head * GROUP + row % GROUP; }
INLINE float key_scale(const Head* h, int key) { return SCALED_CACHE ? h->k_scales[key] : 1.0f; }
INLINE float value_scale(const Head* h, int key) { return SCALED_CACHE ? h->v_scales[key] : 1.0f; }

INLINE global float* output_of(const Head* h, int row) {
  return h->output + offset_of(h->geometry.output, h->batch, head_of(h, row), row / GROUP);
}

// The keys that a row may see are [first_key, end_key).
INLINE int first_key(const Head* h, int row) {
#ifdef WINDOW
  return max(0, h->past + row / GROUP + 1 - WINDOW);
#else
  return 0;
#endif
}

INLINE int end_key(const Head* h, int row) {
#ifdef CAUSAL
  return min(h->keys, h->past + row / GROUP + 1);
#else
  return h->keys;
#endif
}

INLINE bool is_padding(const Head* h, int key) {
#ifdef PADDING
  return h->mask[key] == 0;
#else
  return false;
#endif
}

// Applies all of the mask but the padding to a score. `key` may lie past the end.
INLINE float masked(const Head* h, int row, int key, float score) {
  if (key < first_key(h, row) || key >= end_key(h, row)) return -INFINITY;
#ifdef MASK_TYPE
  const long at =
      offset_of(h->geometry.mask, h->batch, head_of(h, row), row / GROUP) + key * h->geometry.mask_key_stride;
  const float entry = LOAD(MASK_TYPE, (global const STORED(MASK_TYPE)*)h->mask, at);
  if (sizeof(STORED(MASK_TYPE)) == 4) return score + entry;
  if (entry == 0.0f) return -INFINITY;
#endif
  return score;
}

// exp(score - top), also where no key has been seen yet.
INLINE float weight_of(float score, float top) {
  const float difference = score - (top == -INFINITY ? 0.0f : top);
  return SCALED_CACHE && TIER == TIER_PTX ? native_exp(difference) : exp(difference);
}

// A sub-group holds a head's vector with element lane + i * SUBGROUP_SIZE at i.
#define LANE_ELEMENTS CEIL_DIV(HEAD_DIM > VALUE_DIM ? HEAD_DIM : VALUE_DIM, SUBGROUP_SIZE)
#if SUBGROUP_SIZE == 1
#define UNROLL_LANE_ELEMENTS
#else
#define UNROLL_LANE_ELEMENTS UNROLL
#endif
#define FOR_LANE_ELEMENTS(i, d, size)                                                              \
  UNROLL_LANE_ELEMENTS                                                                             \
  for (int i = 0, d = subgroup_lane(); i < CEIL_DIV(size, SUBGROUP_SIZE); ++i, d += SUBGROUP_SIZE) \
    if ((size) % SUBGROUP_SIZE == 0 || d < (size))

// Loads a query or a new key, normalised if epsilon is not negative, and rotated.
INLINE void load_rotated(const Head* h, NEW_ROWS const float* from, global const float* gamma, float epsilon, int token,
                         float elements[LANE_ELEMENTS]) {
  const bool normalised = epsilon >= 0.0f;
  float squares = 0.0f;
  FOR_LANE_ELEMENTS(i, d, HEAD_DIM) {
    squares += from[d] * from[d];
    elements[i] = from[d] * (normalised ? gamma[d] : 1.0f);
#ifdef ROTARY_DIM
    if (ROTARY_DIM == HEAD_DIM || d < ROTARY_DIM) {
      const long at = offset_of(h->geometry.rotation, h->batch, 0, token) + d;
      const int partner = d < ROTARY_DIM / 2 ? d + ROTARY_DIM / 2 : d - ROTARY_DIM / 2;
      const float turned = from[partner] * (normalised ? gamma[partner] : 1.0f) * h->sines[at];
      elements[i] = elements[i] * h->cosines[at] + (d < ROTARY_DIM / 2 ? -turned : turned);
    }
#endif
  }
  if (normalised) {
    const float factor = 1.0f / sqrt(subgroup_sum(squares) / HEAD_DIM + epsilon);
    FOR_LANE_ELEMENTS(i, d, HEAD_DIM) elements[i] *= factor;
  }
}

#ifndef Q_EPSILON
#define Q_EPSILON -1.0f
#endif
#ifndef K_EPSILON
#define K_EPSILON -1.0f
#endif

INLINE void load_query(const Head* h, int row, float elements[LANE_ELEMENTS]) {
  NEW_ROWS const float* from = h->q + offset_of(h->geometry.q, h->batch, head_of(h, row), row / GROUP);
  load_rotated(h, from, h->q_gamma, Q_EPSILON, row / GROUP, elements);
}

// Divides a vector by a power of two so that f16 holds it well, and returns that power.
#define SCALE_FOR_F16(elements, size, scale)                                  \
  do {                                                                        \
    float largest = 0.0f;                                                     \
    FOR_LANE_ELEMENTS(i, d, size) largest = fmax(largest, fabs(elements[i])); \
    const int exponent = clamp(exponent_of(subgroup_max(largest)), -40, 113); \
    FOR_LANE_ELEMENTS(i, d, size) elements[i] *= power_of_two(-exponent);     \
    scale = power_of_two(exponent);                                           \
  } while (0)

#define STORE_CACHE_ROW(rows, scales, size)                                                                \
  do {                                                                                                     \
    if (SCALED_CACHE) {                                                                                    \
      float scale;                                                                                         \
      SCALE_FOR_F16(elements, size, scale);                                                                \
      if (subgroup_lane() == 0) scales[h->past + token] = scale;                                           \
    }                                                                                                      \
    FOR_LANE_ELEMENTS(i, d, size) STORE(KV_TYPE, rows, (size_t)(h->past + token) * size + d, elements[i]); \
  } while (0)

// One sub-group writes one new key, or one new value.
INLINE void append_row(const Head* h, int token, bool is_value) {
  float elements[LANE_ELEMENTS];
  if (is_value) {
    NEW_ROWS const float* from = h->new_v + offset_of(h->geometry.v, h->batch, h->kv_head, token);
    FOR_LANE_ELEMENTS(i, d, VALUE_DIM) elements[i] = from[d];
    STORE_CACHE_ROW(h->v, h->v_scales, VALUE_DIM);
  } else {
    NEW_ROWS const float* from = h->new_k + offset_of(h->geometry.k, h->batch, h->kv_head, token);
    load_rotated(h, from, h->k_gamma, K_EPSILON, token, elements);
    STORE_CACHE_ROW(h->k, h->k_scales, HEAD_DIM);
  }
}

#ifdef SPLITS

// With one query, up to SPLITS work-groups share a head's keys, in multiples of `granule`. The others stay idle.
typedef struct {
  int first, end, index, count;
} Split;

INLINE Split share_keys(const Head* h, int granule, int index) {
  const int first = first_key(h, 0), end = end_key(h, 0);
  const int share = max(1, CEIL_DIV(end - first, granule * SPLITS)) * granule;
  const Split split = {first + index * share, min(end, first + (index + 1) * share), index,
                       max(1, CEIL_DIV(end - first, share))};
  return split;
}

// A split leaves, for each row, its weighted sum of values in vectors of 4, then the top score and the sum of the
// weights.
#define VALUE_QUADS CEIL_DIV(VALUE_DIM, 4)
#define PARTIAL_SIZE (4 * VALUE_QUADS + 4)

INLINE global float* partial_of(const Head* h, global float* partials, int split, int row) {
  return partials + ((size_t)((h->batch * KV_HEADS + h->kv_head) * SPLITS + split) * GROUP + row) * PARTIAL_SIZE;
}

// `callers` whole work-groups call this, the first `count` after publishing partials. Each round of loads costs a trip
// to memory, so a round takes MERGE_BATCH splits.
#define MERGE_BATCH (TIER == TIER_PTX && SPLITS > 12 ? 12 : 2)

INLINE void merge_splits(const Head* h, global float* partials, global uint* counters, int count, int callers,
                         local int* flag) {
  const bool last = arrives_last(counters + h->batch * KV_HEADS + h->kv_head, callers, flag);
  for (int i = get_local_id(0); last && count > 1 && i < GROUP * VALUE_QUADS; i += GROUP_SIZE) {
    const int row = i / VALUE_QUADS, d = i % VALUE_QUADS * 4;
    float4 sum = 0.0f;
    float top = -INFINITY, total = 0.0f;
    KEEP_LOOP
    for (int first = 0; first < count; first += MERGE_BATCH) {
      float4 sums[MERGE_BATCH], statistics[MERGE_BATCH];
      UNROLL
      for (int s = 0; s < MERGE_BATCH; ++s) {
        global float* partial = partial_of(h, partials, min(first + s, count - 1), row);
        sums[s] = observe_float4(partial + d), statistics[s] = observe_float4(partial + 4 * VALUE_QUADS);
      }
      const float old_top = top;
      UNROLL
      for (int s = 0; s < MERGE_BATCH; ++s) top = fmax(top, statistics[s].x);
      sum *= weight_of(old_top, top), total *= weight_of(old_top, top);
      UNROLL
      for (int s = 0; s < MERGE_BATCH; ++s) {
        const float weight = first + s < count ? weight_of(statistics[s].x, top) : 0.0f;
        sum += weight * sums[s], total += weight * statistics[s].y;
      }
    }
    sum *= total == 0.0f ? 0.0f : 1.0f / total;
    global float* to = output_of(h, row) + d;
    to[0] = sum.x;
    if (VALUE_DIM % 4 == 0 || d + 1 < VALUE_DIM) to[1] = sum.y;
    if (VALUE_DIM % 4 == 0 || d + 2 < VALUE_DIM) to[2] = sum.z;
    if (VALUE_DIM % 4 == 0 || d + 3 < VALUE_DIM) to[3] = sum.w;
  }
}

// Stores element d of a row: the result itself, or this split's part of it.
INLINE void finish_element(const Head* h, global float* partials, Split split, int row, int d, float sum, float top,
                           float total) {
  if (split.count == 1) {
    output_of(h, row)[d] = total == 0.0f ? 0.0f : sum / total;
  } else {
    global float* partial = partial_of(h, partials, split.index, row);
    publish_float(partial + d, sum);
    if (d == 0) publish_float(partial + 4 * VALUE_QUADS, top), publish_float(partial + 4 * VALUE_QUADS + 1, total);
  }
}

#endif
