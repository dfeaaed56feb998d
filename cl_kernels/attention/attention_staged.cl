// The kernel attention_tiled on a GPU of any tier: f32, with an online softmax over blocks of BLOCK keys.
//
// A work-group takes ROWS rows, or with SPLITS (one query, ROWS = GROUP) a share of their keys. All items load a block
// at once. The keys are staged in local memory, where an item scores one of them for SCORE_ROWS rows, and the values
// wait in registers to take their place. An item then weighs one vector of the values for VALUE_ROWS rows.
// Constants: those four and VECTOR, and those of attention.h.
#include "attention.h"
#include "vector.h"

#define KEY_VECTORS (HEAD_DIM / VECTOR)
#define VALUE_VECTORS (VALUE_DIM / VECTOR)
// An odd length puts neighbouring keys into different banks.
#define STAGED_VECTORS ((KEY_VECTORS > VALUE_VECTORS ? KEY_VECTORS : VALUE_VECTORS) | 1)

// Shares `count` jobs among the items, in a constant number of turns.
#define TURNS(count) CEIL_DIV(count, GROUP_SIZE)
#define FOR_JOBS(turn, job, count)                                                \
  UNROLL                                                                          \
  for (uint turn = 0, job = item; turn < TURNS(count); ++turn, job += GROUP_SIZE) \
    if ((count) % GROUP_SIZE == 0 || job < (count))
#define VALUE_JOBS (ROWS / VALUE_ROWS * VALUE_VECTORS)

// A vector of a key or a value as it is stored, so that nothing waits for the load before it is needed.
typedef struct {
  STORED_VECTOR(KV_TYPE) elements;
  float scale;
} Fetched;

INLINE Fetched fetch(KvRow row, int vector) {
  const Fetched fetched = {((global const STORED_VECTOR(KV_TYPE)*)row.elements)[vector], scale_of(row)};
  return fetched;
}

INLINE floatv widened(Fetched fetched) { return (WIDEN_VECTOR(KV_TYPE, fetched.elements) - KV_ZERO) * fetched.scale; }

// Loads this item's share of the block's keys for which `wanted` holds. Those from `end` on repeat the last, since the
// rest of a page may hold anything.
#define FETCH_ROWS(to, row_of, vectors, block, wanted)            \
  FOR_JOBS(turn, job, BLOCK* vectors) {                           \
    const int key = min((block) + (int)(job / vectors), end - 1); \
    if (wanted) to[turn] = fetch(row_of(&h, key), job % vectors); \
  }
#define FETCH_BLOCK(block, wanted)                                                           \
  if ((block) < end) {                                                                       \
    FETCH_ROWS(keys, key_row, KEY_VECTORS, block, wanted)                                    \
    FETCH_ROWS(values, value_row, VALUE_VECTORS, block, wanted)                              \
    hidden = (block) + (int)(item % BLOCK) >= end || is_padding(&h, (block) + item % BLOCK); \
  }

INLINE float own_norm(global const float* from, float epsilon) {
  if (epsilon < 0.0f) return 1.0f;
  floatv squares = 0.0f;
  _Pragma("unroll 4") for (int d = 0; d < HEAD_DIM; d += VECTOR) squares +=
      vector_load(from + d) * vector_load(from + d);
  return norm_of_head(vector_sum(squares), epsilon);
}

#ifdef APPENDS
// Unlike append_row these give each item one element, since on the portable tier a sub-group is a single item.
INLINE void stage_new_row(const Head* h, int job, local float* key, local float* value) {
  global const float* from = h->new_k + offset_of(h, h->geometry.k, h->kv_head, 0);
  if (job < HEAD_DIM) {
    key[job] = rotated(h, from, h->k_gamma, K_EPSILON >= 0.0f, 0, job) * own_norm(from, K_EPSILON);
  } else {
    from = h->new_v + offset_of(h, h->geometry.v, h->kv_head, 0);
    value[job - HEAD_DIM] = from[job - HEAD_DIM];
#ifdef V_EPSILON
    value[job - HEAD_DIM] *= own_norm(from, V_EPSILON);
#endif
  }
}

INLINE void store_new_element(KvRow row, local const floatv* elements, int vectors, int d) {
  Lanes largest = {0.0f};
  _Pragma("unroll 4") for (int i = 0; SCALED_CACHE && i < vectors; ++i) {
    const Lanes some = {elements[i]};
    UNROLL
    for (int e = 0; e < VECTOR; ++e) largest.at[e] = fmax(largest.at[e], cache_magnitude(some.at[e]));
  }
  const float scale = cache_scale(vector_max(largest.all));
  if (SCALED_CACHE && d == 0) *row.scale = scale;
  STORE(KV_TYPE, row.elements, d, cache_element(((local const float*)elements)[d], scale));
}
#endif

KERNEL attention_staged(ATTENTION_ARGUMENTS) {
  local floatv queries[ROWS][KEY_VECTORS], staged[BLOCK][STAGED_VECTORS];
  local float4 weight_vectors[ROWS][BLOCK / 4 + 1];
  local float norms[ROWS], rescales[ROWS];
  // With one row, a compiler would otherwise have all items load them while one stores, which race checkers report.
  volatile local float tops[ROWS], totals[ROWS];
#define WEIGHT(r, j) ((local float*)weight_vectors[r])[j]
  const uint item = get_local_id(0);
  // An idle work-group runs through with nothing to do: PoCL miscompiles barriers that follow a return or lie in a
  // branch.
#ifdef SPLITS
  local int flag;
  const Head h = head_of_sequence(ARGUMENTS_AS_HEAD, step);
  const Split split = share_keys(&h, BLOCK, get_group_id(0));
  const int first_row = 0, last_row = last_row_of(&h), first = split.first, end = split.end;
  const int rows = split.index < split.count ? ROWS : 0;
#else
  // The last rows see the most keys, so they start first.
  const Head h = head_of_block(ARGUMENTS_AS_HEAD, step, get_num_groups(0) - 1 - get_group_id(0), ROWS);
  const int first_row = h.first_row, last_row = last_row_of(&h), rows = first_row <= last_row ? ROWS : 0;
  const int first = first_key(&h, first_row), end = rows == 0 ? 0 : end_key(&h, min(first_row + ROWS - 1, last_row));
#endif

  Fetched keys[TURNS(BLOCK * KEY_VECTORS)], values[TURNS(BLOCK * VALUE_VECTORS)];
  // Whether no row sees the key that this item scores.
  bool hidden;
  // One query's time is that of its trips to memory, so it loads each block well ahead.
#ifdef APPENDS
  FETCH_BLOCK(first, key < h.past)
#elif defined(SPLITS)
  FETCH_BLOCK(first, true)
#endif

#define QUERY(row) (q + offset_of(&h, geometry.q, head_of(&h, row), (row) / GROUP))
  if (rows > 0) {
    _Pragma("unroll 4") for (uint turn = 0; turn < TURNS(ROWS * HEAD_DIM); ++turn) {
      const uint job = turn * GROUP_SIZE + item, d = job % HEAD_DIM;
      const uint row = min(first_row + (int)(job / HEAD_DIM), last_row);
      const float element = rotated(&h, QUERY(row), q_gamma, Q_EPSILON >= 0.0f, row / GROUP, d);
      if (ROWS * HEAD_DIM % GROUP_SIZE == 0 || job < ROWS * HEAD_DIM) ((local float*)queries)[job] = element;
    }
  }
  for (int r = item; r < rows; r += GROUP_SIZE) {
    norms[r] = own_norm(QUERY(min(first_row + r, last_row)), Q_EPSILON) * geometry.scale;
    tops[r] = -INFINITY, totals[r] = 0.0f;
  }
#ifdef APPENDS
  const int new_elements = split.index == split.count - 1 && h.keys > 0 ? HEAD_DIM + VALUE_DIM : 0;
  for (int job = item; job < new_elements; job += GROUP_SIZE)
    stage_new_row(&h, job, (local float*)staged[0], (local float*)staged[1]);
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int job = item; job < new_elements; job += GROUP_SIZE) {
    if (job < HEAD_DIM) {
      store_new_element(key_row(&h, h.past), staged[0], KEY_VECTORS, job);
    } else {
      store_new_element(value_row(&h, h.past), staged[1], VALUE_VECTORS, job - HEAD_DIM);
    }
  }
#endif
  floatv sums[TURNS(VALUE_JOBS)][VALUE_ROWS];
  UNROLL
  for (int i = 0; i < TURNS(VALUE_JOBS) * VALUE_ROWS; ++i) sums[i / VALUE_ROWS][i % VALUE_ROWS] = 0.0f;
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
#ifdef APPENDS
  if (new_elements > 0) FETCH_BLOCK(first, key >= h.past)
#endif

  for (int block = first; block < end; block += BLOCK) {
#ifndef SPLITS
    FETCH_BLOCK(block, true)
#endif
    FOR_JOBS(turn, job, BLOCK * KEY_VECTORS) staged[job / KEY_VECTORS][job % KEY_VECTORS] = widened(keys[turn]);
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint job = item; job < ROWS / SCORE_ROWS * BLOCK; job += GROUP_SIZE) {
      const int j = job % BLOCK, r = job / BLOCK * SCORE_ROWS;
      // With one row, each element of the vector has a sum of its own, so that they need not wait for each other.
      floatv apart = 0.0f;
      float products[SCORE_ROWS] = {0.0f};
      _Pragma("unroll 4") for (int d = 0; d < KEY_VECTORS; ++d) {
        const Lanes key = {staged[j][d]};
        if (SCORE_ROWS == 1) apart += queries[r][d] * key.all;
        UNROLL
        for (int i = 0; SCORE_ROWS > 1 && i < SCORE_ROWS; ++i) {
          const Lanes query = {queries[r + i][d]};
          UNROLL
          for (int e = 0; e < VECTOR; ++e) products[i] += query.at[e] * key.at[e];
        }
      }
      if (SCORE_ROWS == 1) products[0] = vector_sum(apart);
      UNROLL
      for (int i = 0; i < SCORE_ROWS; ++i)
        WEIGHT(r + i, j) =
            hidden ? -INFINITY : masked(&h, min(first_row + r + i, last_row), block + j, products[i] * norms[r + i]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    FOR_JOBS(turn, job, BLOCK * VALUE_VECTORS) staged[job / VALUE_VECTORS][job % VALUE_VECTORS] = widened(values[turn]);
#ifdef SPLITS
    FETCH_BLOCK(block + BLOCK, true)
#endif
    for (uint r = item; r < ROWS; r += GROUP_SIZE) {
      float4 largest = tops[r];
      for (int j = 0; j < BLOCK / 4; ++j) largest = fmax(largest, weight_vectors[r][j]);
      const float top = FOLD_4(fmax, largest);
      rescales[r] = weight_of(tops[r], top), tops[r] = top;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint job = item; job < ROWS * BLOCK; job += GROUP_SIZE)
      WEIGHT(job / BLOCK, job % BLOCK) = weight_of(WEIGHT(job / BLOCK, job % BLOCK), tops[job / BLOCK]);
    barrier(CLK_LOCAL_MEM_FENCE);

    FOR_JOBS(turn, job, VALUE_JOBS) {
      const int r = job / VALUE_VECTORS * VALUE_ROWS, d = job % VALUE_VECTORS;
      UNROLL
      for (int i = 0; i < VALUE_ROWS; ++i) sums[turn][i] *= rescales[r + i];
      KEEP_LOOP
      for (int j = 0; j < BLOCK; j += 4) {
        const floatv four[4] = {staged[j][d], staged[j + 1][d], staged[j + 2][d], staged[j + 3][d]};
        UNROLL
        for (int i = 0; i < VALUE_ROWS; ++i) {
          const float4 w = weight_vectors[r + i][j / 4];
          sums[turn][i] = w.w * four[3] + (w.z * four[2] + (w.y * four[1] + (w.x * four[0] + sums[turn][i])));
        }
      }
    }
    for (uint r = item; r < ROWS; r += GROUP_SIZE) {
      float4 total = 0.0f;
      for (int j = 0; j < BLOCK / 4; ++j) total += weight_vectors[r][j];
      totals[r] = totals[r] * rescales[r] + FOLD_4(ADD, total);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  FOR_JOBS(turn, job, VALUE_JOBS) {
    UNROLL
    for (int i = 0; i < VALUE_ROWS * VECTOR; ++i) {
      const int r = job / VALUE_VECTORS * VALUE_ROWS + i / VECTOR, d = job % VALUE_VECTORS * VECTOR + i % VECTOR;
      const Lanes sum = {sums[turn][i / VECTOR]};
#ifdef SPLITS
      if (rows > 0) finish_element(&h, partials, split, r, d, sum.at[i % VECTOR], tops[r], totals[r]);
#else
      if (first_row + r <= last_row) store_element(&h, first_row + r, d, sum.at[i % VECTOR], tops[r], totals[r]);
#endif
    }
  }
#ifdef SPLITS
  if (SPLITS > 1) merge_splits(&h, partials, counters, split.count, get_num_groups(0), &flag);
#endif
}
