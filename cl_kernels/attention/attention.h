// What all attention kernels share: their arguments, the fused work on new rows, the mask, and split contexts.
//
// Constants: HEADS, HEAD_DIM, VALUE_DIM, those of kv_pages.h, and where they apply:
//   PAGE_GROUP        keys and values lie in pages, which `step` lists for each sequence in the table of this number.
//                     Without it they are the tensors `k` and `v`, and each entry of the batch is a sequence.
//   APPENDS           this kernel writes the new row itself, there being one; otherwise kv_append has run
//   ROTARY_DIM        queries and new keys are rotated by `cosines` and `sines`
//   Q_EPSILON, K_EPSILON   they are RMS-normalised first
//   V_EPSILON         so are new values, without a weight. VALUE_DIM is then HEAD_DIM.
//   CAUSAL, WINDOW    a query sees the keys up to its own, and only the last WINDOW of those
//   LOOKS_AHEAD       `step` may have prompts whose queries also see all the new keys of their sequence
//   PADDING           `step` may mark keys that no query sees
//   MASK_TYPE         `mask` is a tensor: f32 is added to the scores, boolean hides where false
//   SOFT_CAP          a score s becomes SOFT_CAP * tanh(s / SOFT_CAP) before the mask
//   GATE_OFFSET       an output is multiplied by the sigmoid of what lies so far after its element of the query
//   SINKS             each head has one more key, whose score is in `sinks` and whose value is 0
// A query that sees no key gives zeros.
//
// A "row" here is one query of one head. The GROUP heads that share keys (GQA) take neighbouring rows.
#pragma once
#include "handover.h"
#include "kv_pages.h"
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
  int first_sequence, decoding, slots;
} Geometry;

// The address space of the queries and of the new keys and values. Kernels written against release 0.1.0 may set it.
#ifndef NEW_ROWS
#define NEW_ROWS global
#endif

// One KV head of one sequence. Kernels pass their arguments around in this.
typedef struct {
  NEW_ROWS const float *q, *new_k, *new_v;
  global const float *cosines, *sines, *q_gamma, *k_gamma, *sinks;
  global const uchar* mask;
  global Cached *k, *v;
  global float* output;
  Geometry geometry;
  int kv_head;
  // Where the sequence's new tokens lie in the tensors, and how many there are.
  int batch, first_token, queries;
  int past, keys;
  global const int *pages, *padding;
  // The first row of the block that head_of_block has found. A block may lie past the last row.
  int first_row;
  // Where keys are split: the sequence's number, and that of its first split's partial sums.
  int sequence, first_partial;
  // What WINDOW may stand for, if it is no constant.
  int window;
  int looks_ahead;
} Head;

#define ATTENTION_ARGUMENTS                                                                                            \
  global const float *q, global const float *k, global const float *v, global Cached *k_cache, global Cached *v_cache, \
      global const uchar *mask, global const float *cosines, global const float *sines, global const float *q_gamma,   \
      global const float *k_gamma, global const float *sinks, global const int *step, global float *output,            \
      global float *partials, global uint *counters, Geometry geometry

// Work-groups are numbered (anything, KV head, sequence or 0).
#define ARGUMENTS_AS_HEAD \
  ((Head){q, k, v, cosines, sines, q_gamma, k_gamma, sinks, mask, k_cache, v_cache, output, geometry, get_group_id(1)})

INLINE long offset_of(const Head* h, Strides s, int head, int token) {
  return s.start + h->batch * s.batch + head * s.head + (h->first_token + token) * s.token;
}

INLINE Head with_own_splits(Head h) {
  h.sequence = get_group_id(2), h.first_partial = (h.sequence * KV_HEADS + h.kv_head) * get_num_groups(0);
  return h;
}

#ifdef PAGE_GROUP

INLINE Head with_sequence(Head h, global const int* step, Sequence sequence) {
  h.batch = sequence.first_row / h.geometry.queries, h.first_token = sequence.first_row % h.geometry.queries;
  h.queries = sequence.rows, h.past = sequence.past, h.keys = sequence.keys;
  h.pages = step + sequence.tables_at + PAGE_GROUP * sequence.table_size;
  h.padding = sequence.padding_at == 0 ? 0 : step + sequence.padding_at;
  return h;
}

INLINE Head head_of_sequence(Head h, global const int* step) {
  return with_sequence(with_own_splits(h), step, sequence_at(step, get_group_id(2)));
}

// The sequences from geometry.first_sequence on are cut into blocks of `size` rows. Each gets a spare block for its
// rounding, so that where it starts follows from the rows before it.
INLINE int first_block(const Head* h, global const int* step, int sequence, int size) {
  const int first = h->geometry.first_sequence;
  return (sequence_at(step, sequence).rows_before - sequence_at(step, first).rows_before) * GROUP / size + sequence -
         first;
}

INLINE int block_count(const Head* h, global const int* step, int size) {
  const int last = sequence_count(step) - 1;
  return first_block(h, step, last, size) + CEIL_DIV(sequence_at(step, last).rows * GROUP, size);
}

INLINE Head head_of_block(Head h, global const int* step, int block, int size) {
  int low = h.geometry.first_sequence, start = 0;
  for (int high = sequence_count(step); high - low > 1;) {
    const int middle = (low + high) / 2;
    const int middle_start = first_block(&h, step, middle, size);
    if (middle_start <= block) {
      low = middle, start = middle_start;
    } else {
      high = middle;
    }
  }
  h.first_row = (block - start) * size;
#ifdef LOOKS_AHEAD
#ifdef WINDOW
  const int needed = LOOK_AHEAD_IN_WINDOWS;
#else
  const int needed = LOOK_AHEAD_EVERYWHERE;
#endif
  h.looks_ahead = look_ahead_of(step, low) >= needed;
#endif
  return with_sequence(h, step, sequence_at(step, low));
}

INLINE KvRow key_row(const Head* h, int key) { return kv_row(h->k, HEAD_DIM, page_at(h->pages, key), key, h->kv_head); }

INLINE KvRow value_row(const Head* h, int key) {
  return kv_row(h->v, VALUE_DIM, page_at(h->pages, key), key, h->kv_head);
}

#else

INLINE Head head_of_sequence(Head h, global const int* step) {
  h.batch = get_group_id(2), h.queries = h.geometry.queries, h.keys = h.geometry.keys;
  return with_own_splits(h);
}

INLINE Head head_of_block(Head h, global const int* step, int block, int size) {
  h.first_row = block * size;
  return head_of_sequence(h, step);
}

INLINE KvRow key_row(const Head* h, int key) {
  return (KvRow){(global Cached*)h->new_k + offset_of(h, h->geometry.k, h->kv_head, 0) + (size_t)key * HEAD_DIM};
}

INLINE KvRow value_row(const Head* h, int key) {
  return (KvRow){(global Cached*)h->new_v + offset_of(h, h->geometry.v, h->kv_head, 0) + (size_t)key * VALUE_DIM};
}

#endif

INLINE int head_of(const Head* h, int row) { return h->kv_head * GROUP + row % GROUP; }
INLINE int last_row_of(const Head* h) { return h->queries * GROUP - 1; }
INLINE float scale_of(KvRow row) { return SCALED_CACHE ? *row.scale : 1.0f; }

// Elements from d on, still to be multiplied by the row's scale.
#define ROW_ELEMENT(row, d) (LOAD(KV_TYPE, (row).elements, d) - KV_ZERO)
#define ROW_VECTOR(row, d) (LOAD_VECTOR(KV_TYPE, (row).elements + (d)) - KV_ZERO)

INLINE global float* output_of(const Head* h, int row) {
  return h->output + offset_of(h, h->geometry.output, head_of(h, row), row / GROUP);
}

// The keys that a row may see are [first_key, end_key).
INLINE int first_key(const Head* h, int row) {
#ifdef WINDOW
#ifdef LOOKS_AHEAD
  if (h->looks_ahead && row / GROUP >= WINDOW) return h->past;
#endif
  return max(0, h->past + row / GROUP + 1 - WINDOW);
#else
  return 0;
#endif
}

INLINE int end_key(const Head* h, int row) {
#ifdef LOOKS_AHEAD
  if (h->looks_ahead) return h->keys;
#endif
#ifdef CAUSAL
  return min(h->keys, h->past + row / GROUP + 1);
#else
  return h->keys;
#endif
}

// The lowest bit is set if `key` is padding, and those above it tell the same of the keys up to a multiple of 32.
INLINE uint padding_from(const Head* h, int key) {
#ifdef PADDING
  if (h->padding) return (uint)h->padding[(uint)key / 32] >> (uint)key % 32;
#endif
  return 0;
}

INLINE bool is_padding(const Head* h, int key) { return padding_from(h, key) & 1; }

// For a score or a vector of them.
#ifdef SOFT_CAP
#define CAPPED(score) (SOFT_CAP * tanh((score) * (1.0f / SOFT_CAP)))
#else
#define CAPPED(score) (score)
#endif

// Applies the soft cap and all of the mask but the padding to a score. `key` may lie past the end.
INLINE float masked(const Head* h, int row, int key, float score) {
  if (key < first_key(h, row) || key >= end_key(h, row)) return -INFINITY;
  score = CAPPED(score);
#ifdef MASK_TYPE
  const long at = offset_of(h, h->geometry.mask, head_of(h, row), row / GROUP) + key * h->geometry.mask_key_stride;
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

// What a row's weighted sum of values is divided by, once `total` has all its keys' weights, each exp(score - top). A
// sink far above the top makes it infinite, and so the result 0.
INLINE float final_total(const Head* h, int row, float top, float total) {
#ifdef SINKS
  return total + weight_of(h->sinks[head_of(h, row)], top);
#else
  return total;
#endif
}

// For a function that unrolled loops call dozens of times. Inlined, it takes a CPU that emulates PTX minutes to
// compile.
#if defined(PTX_EMULATED) && (defined(GATE_OFFSET) || defined(SOFT_CAP))
#define UNROLLED_OFTEN static __attribute__((noinline))
#else
#define UNROLLED_OFTEN INLINE
#endif

// What element d of a row's output is multiplied by.
UNROLLED_OFTEN float gate_of(const Head* h, int row, int d) {
#ifdef GATE_OFFSET
  return 1.0f / (1.0f + exp(-h->q[offset_of(h, h->geometry.q, head_of(h, row), row / GROUP) + GATE_OFFSET + d]));
#else
  return 1.0f;
#endif
}
INLINE float2 gates2(const Head* h, int row, int d) { return (float2)(gate_of(h, row, d), gate_of(h, row, d + 1)); }
INLINE float4 gates4(const Head* h, int row, int d) { return (float4)(gates2(h, row, d), gates2(h, row, d + 2)); }

INLINE void store_element(const Head* h, int row, int d, float sum, float top, float total) {
  total = final_total(h, row, top, total);
  output_of(h, row)[d] = total == 0.0f ? 0.0f : sum / total * gate_of(h, row, d);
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

// Element d of a query or a new key, rotated. With a norm it is still to be multiplied by norm_of_head.
INLINE float rotated(const Head* h, NEW_ROWS const float* from, global const float* gamma, bool normalised, int token,
                     int d) {
  const float element = from[d] * (normalised ? gamma[d] : 1.0f);
#ifdef ROTARY_DIM
  if (ROTARY_DIM == HEAD_DIM || d < ROTARY_DIM) {
    const long at = offset_of(h, h->geometry.rotation, 0, token) + d;
    const int partner = d < ROTARY_DIM / 2 ? d + ROTARY_DIM / 2 : d - ROTARY_DIM / 2;
    const float turned = from[partner] * (normalised ? gamma[partner] : 1.0f) * h->sines[at];
    return element * h->cosines[at] + (d < ROTARY_DIM / 2 ? -turned : turned);
  }
#endif
  return element;
}

INLINE float norm_of_head(float squares, float epsilon) { return 1.0f / sqrt(squares / HEAD_DIM + epsilon); }

// Loads a query or a new key, normalised if epsilon is not negative, and rotated.
INLINE void load_rotated(const Head* h, NEW_ROWS const float* from, global const float* gamma, float epsilon, int token,
                         float elements[LANE_ELEMENTS]) {
  const bool normalised = epsilon >= 0.0f;
  float squares = 0.0f;
  FOR_LANE_ELEMENTS(i, d, HEAD_DIM) {
    squares += from[d] * from[d];
    elements[i] = rotated(h, from, gamma, normalised, token, d);
  }
  if (normalised) {
    const float factor = norm_of_head(subgroup_sum(squares), epsilon);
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
  NEW_ROWS const float* from = h->q + offset_of(h, h->geometry.q, head_of(h, row), row / GROUP);
  load_rotated(h, from, h->q_gamma, Q_EPSILON, row / GROUP, elements);
}

// f16 holds a vector well as it is unless its largest element is very small or large. Most need no scale, then, and
// attention_wgmma spends nothing on a scale of 1.
INLINE int f16_exponent(float largest) {
  return largest == 0.0f || (largest >= 0x1p-8f && largest < 0x1p12f) ? 0 : clamp(exponent_of(largest), -40, 113);
}

// Divides a vector by a power of two so that f16 holds it well, and returns that power.
#define SCALE_FOR_F16(elements, size, scale)                                  \
  do {                                                                        \
    float largest = 0.0f;                                                     \
    FOR_LANE_ELEMENTS(i, d, size) largest = fmax(largest, fabs(elements[i])); \
    const int exponent = f16_exponent(subgroup_max(largest));                 \
    FOR_LANE_ELEMENTS(i, d, size) elements[i] *= power_of_two(-exponent);     \
    scale = power_of_two(exponent);                                           \
  } while (0)

// A cached row's scale follows from the largest magnitude of its elements, and what is stored of each from the scale.
#if KV_BYTES == 1
// Codes of 1 to 255, rounded to nearest. A NaN reaches the scale, since no code stands for one.
INLINE float cache_magnitude(float x) { return isnan(x) ? INFINITY : fabs(x); }
INLINE float cache_scale(float largest) { return isinf(largest) ? NAN : fmax(largest, 0x1p-40f) / 127.0f; }
INLINE float cache_element(float x, float scale) { return fmin(fmax(rint(x / scale), -127.0f), 127.0f) + KV_ZERO; }
#else
INLINE float cache_magnitude(float x) { return fabs(x); }
INLINE float cache_scale(float largest) { return SCALED_CACHE ? power_of_two(f16_exponent(largest)) : 1.0f; }
INLINE float cache_element(float x, float scale) { return x * power_of_two(-exponent_of(scale)); }
#endif

#define STORE_CACHE_ROW(row, size)                                                                    \
  do {                                                                                                \
    float largest = 0.0f;                                                                             \
    FOR_LANE_ELEMENTS(i, d, size) largest = fmax(largest, cache_magnitude(elements[i]));              \
    const float scale = SCALED_CACHE ? cache_scale(subgroup_max(largest)) : 1.0f;                     \
    if (SCALED_CACHE && subgroup_lane() == 0) *row.scale = scale;                                     \
    FOR_LANE_ELEMENTS(i, d, size) STORE(KV_TYPE, row.elements, d, cache_element(elements[i], scale)); \
  } while (0)

// One sub-group writes one new key, or one new value.
INLINE void append_row(const Head* h, int token, bool is_value) {
  float elements[LANE_ELEMENTS];
  if (is_value) {
    const KvRow row = value_row(h, h->past + token);
    NEW_ROWS const float* from = h->new_v + offset_of(h, h->geometry.v, h->kv_head, token);
    FOR_LANE_ELEMENTS(i, d, VALUE_DIM) elements[i] = from[d];
#ifdef V_EPSILON
    float squares = 0.0f;
    FOR_LANE_ELEMENTS(i, d, VALUE_DIM) squares += elements[i] * elements[i];
    const float factor = norm_of_head(subgroup_sum(squares), V_EPSILON);
    FOR_LANE_ELEMENTS(i, d, VALUE_DIM) elements[i] *= factor;
#endif
    STORE_CACHE_ROW(row, VALUE_DIM);
  } else {
    const KvRow row = key_row(h, h->past + token);
    NEW_ROWS const float* from = h->new_k + offset_of(h, h->geometry.k, h->kv_head, token);
    load_rotated(h, from, h->k_gamma, K_EPSILON, token, elements);
    STORE_CACHE_ROW(row, HEAD_DIM);
  }
}

// Where a walk over a row's keys starts: at a multiple of 16, so that no tile of 16 keys spans two pages.
INLINE int first_tile(const Head* h, int row) { return first_key(h, row) & ~15; }

#ifdef SPLITS

// Split-K for a sequence with one query: up to SPLITS work-groups share a head's keys, in multiples of `granule`. The
// others stay idle, as all do for an entry of the step that has no row.
typedef struct {
  int first, end, index, count;
} Split;

INLINE Split share_keys(const Head* h, int granule, int index) {
  const int first = first_tile(h, 0), end = end_key(h, 0);
  const int share = max(1, CEIL_DIV(end - first, granule * SPLITS)) * granule;
  const Split split = {first + index * share, min(end, first + (index + 1) * share), index,
                       max(h->queries, CEIL_DIV(end - first, share))};
  return split;
}

// A split leaves, for each row, its weighted sum of values in vectors of 4, then the top score and the sum of the
// weights.
#define VALUE_QUADS CEIL_DIV(VALUE_DIM, 4)
#define PARTIAL_SIZE (4 * VALUE_QUADS + 4)

INLINE int split_head(const Head* h) { return h->sequence * KV_HEADS + h->kv_head; }

INLINE global float* partial_of(const Head* h, global float* partials, int split, int row) {
  return partials + ((size_t)(h->first_partial + split) * GROUP + row) * PARTIAL_SIZE;
}

// `callers` whole work-groups call this, the first `count` after publishing partials. Each round of loads costs a trip
// to memory, so a round takes MERGE_BATCH splits.
#ifndef MERGE_BATCH
#define MERGE_BATCH (TIER == TIER_PTX && SPLITS > 12 ? 12 : 2)
#endif

INLINE void merge_splits(const Head* h, global float* partials, global uint* counters, int count, int callers,
                         local int* flag) {
  const bool last = arrives_last(counters + split_head(h), callers, flag);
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
    total = final_total(h, row, top, total);
    sum *= total == 0.0f ? 0.0f : 1.0f / total;
    global float* to = output_of(h, row) + d;
    to[0] = sum.x * gate_of(h, row, d);
    if (VALUE_DIM % 4 == 0 || d + 1 < VALUE_DIM) to[1] = sum.y * gate_of(h, row, d + 1);
    if (VALUE_DIM % 4 == 0 || d + 2 < VALUE_DIM) to[2] = sum.z * gate_of(h, row, d + 2);
    if (VALUE_DIM % 4 == 0 || d + 3 < VALUE_DIM) to[3] = sum.w * gate_of(h, row, d + 3);
  }
}

// Stores element d of a row: the result itself, or this split's part of it.
INLINE void finish_element(const Head* h, global float* partials, Split split, int row, int d, float sum, float top,
                           float total) {
  if (split.count == 1) {
    store_element(h, row, d, sum, top, total);
  } else {
    global float* partial = partial_of(h, partials, split.index, row);
    publish_float(partial + d, sum);
    if (d == 0) publish_float(partial + 4 * VALUE_QUADS, top), publish_float(partial + 4 * VALUE_QUADS + 1, total);
  }
}

#endif
