// FlashAttention on tensor cores over pages of f16 or u8, with an online softmax: the score matrix is never stored.
//
// A warp holds 16 rows as the A operand and walks tiles of 16 keys, which go from global memory straight to registers
// as the B operand; the next tile loads while this one is used. For many queries the warps of a work-group take
// different rows. With SPLITS (one query) they take turns at the tiles of the work-group's share of the keys, and are
// combined through local memory. Constants: those of attention.h; HEAD_DIM = VALUE_DIM is a multiple of 32.
#pragma once
#include "attention.h"
#include "kv_halves.h"

#define D HEAD_DIM
#define STEPS (D / 16)
// Of each value a lane loads STEPS words of two elements, RUN at a time.
#if STEPS % 4 == 0
#define RUN 4
#else
#define RUN 2
#endif

#ifdef SPLITS
#define QUERY_ROWS GROUP
#define HALVES (GROUP > 8 ? 2 : 1)
#define TILE_STRIDE (16 * SUBGROUPS)
#else
#define QUERY_ROWS (16 * SUBGROUPS)
#define HALVES 2
#define TILE_STRIDE 16
#endif

// A run of words of a value, as the pages hold them. Keys and values become f16 only where they are used, so that
// nothing waits for their loads before then.
#if KV_BYTES == 2
typedef PASTE(uint, RUN) ValueRun;
INLINE uint run_word(ValueRun run, int i) {
#if RUN == 4
  if (i >= 2) return i == 2 ? run.z : run.w;
#endif
  return i == 0 ? run.x : run.y;
}
// Element `odd` of word i of two values, side by side.
INLINE uint value_halves(ValueRun a, ValueRun b, int i, int odd) {
  return odd ? high_halves(run_word(a, i), run_word(b, i)) : low_halves(run_word(a, i), run_word(b, i));
}
#else
#if RUN == 4
typedef uint2 ValueRun;
INLINE uint run_codes(ValueRun run, int i) { return i < 2 ? run.x : run.y; }
#else
typedef uint ValueRun;
INLINE uint run_codes(ValueRun run, int i) { return run; }
#endif
INLINE uint value_halves(ValueRun a, ValueRun b, int i, int odd) {
  return code_halves(permute_bytes(run_codes(a, i), run_codes(b, i), i % 2 ? 0x7362 : 0x5140), odd ? 0x4342 : 0x4140);
}
#endif

typedef struct {
  KvPiece pieces[2][D / 32];
  float scales[4], value_scales[4];
  uint padding;
} Keys;

typedef struct {
  ValueRun runs[4][STEPS / RUN];
} Values;

// Of a tile's 16 keys, a lane has the scores, and loads the values, of these four.
INLINE int lane_key(int i) { return subgroup_lane() % 4 * 2 + i % 2 + i / 2 * 8; }

// Where lane group g keeps its i-th word of a value.
INLINE int value_word(int g, int i) { return i / RUN * 8 * RUN + g * RUN + i % RUN; }

// Keys from `end` on repeat the last one, since the page may hold anything there.
INLINE void load_keys(Keys* keys, const Head* h, int page, int tile, int end) {
  const int g = subgroup_lane() / 4, t = subgroup_lane() % 4, last = end - 1 - tile;
  const KvRow first = kv_row(h->k, D, page, tile, h->kv_head), first_value = kv_row(h->v, D, page, tile, h->kv_head);
  UNROLL
  for (int i = 0; i < 2 * (D / 32); ++i) {
    global const KvPiece* row = (global const KvPiece*)(first.elements + min(i % 2 * 8 + g, last) * D);
    keys->pieces[i % 2][i / 2] = row[i / 2 * 4 + t];
  }
  UNROLL
  for (int i = 0; i < 4; ++i) {
    const int key = min(lane_key(i), last);
    keys->scales[i] = first.scale[key], keys->value_scales[i] = first_value.scale[key];
  }
  keys->padding = padding_from(h, tile);
}

INLINE void load_values(Values* values, const Head* h, int page, int tile, int end) {
  const KvRow first = kv_row(h->v, D, page, tile, h->kv_head);
  UNROLL
  for (int j = 0; j < 4; ++j) {
    global const Cached* row = first.elements + min(lane_key(j), end - 1 - tile) * D;
    UNROLL
    for (int i = 0; i < STEPS; i += RUN)
      values->runs[j][i / RUN] = *(global const ValueRun*)(row + 2 * value_word(subgroup_lane() / 4, i));
  }
}

// Which four elements of the output are in entry `column` (0 or 1) of the accumulators i to i + 3.
INLINE int output_quad(int i, int column) { return value_word(subgroup_lane() % 4 * 2 + column, i / 2) / 2; }

typedef struct {
  uint4 queries[QUERY_ROWS][D / 8 + 4];
  float query_scales[QUERY_ROWS];
#ifdef SPLITS
  float4 warp_sums[SUBGROUPS][GROUP][D / 4 + 1];
  // The top score and the sum of the weights.
  float2 warp_weights[SUBGROUPS][GROUP];
#endif
} AttentionMemory;

// A warp's keys are those of [first, end) that its tiles cover. Its rows start at group_row + warp_row.
typedef struct {
  int first, end, group_row, warp_row;
  // Of the tile after the one that is loaded.
  int next_page;
  Keys keys;
  Values values;
} Walk;

// A tile with a new row can be loaded only once that is written; the others load behind the queries' rotation.
INLINE bool loads_early(const Head* h, const Walk* walk) {
#ifdef APPENDS
  return walk->first + 16 <= h->past;
#else
  return true;
#endif
}

INLINE void start_walk(const Head* h, Walk* walk) {
  if (walk->first >= walk->end) return;
  const int page = page_at(h->pages, walk->first);
  walk->next_page = page_at(h->pages, min(walk->first + TILE_STRIDE, walk->end - 1));
  load_keys(&walk->keys, h, page, walk->first, walk->end), load_values(&walk->values, h, page, walk->first, walk->end);
}

INLINE void load_first_tile(const Head* h, Walk* walk, bool early) {
  if (early == loads_early(h, walk)) start_walk(h, walk);
}

// The whole work-group turns its queries into f16, and appends the new row if it is among its keys.
INLINE void stage_queries(const Head* h, Walk* walk, local AttentionMemory* memory) {
#ifdef APPENDS
  const int jobs = QUERY_ROWS + (walk->end > h->past && h->keys > 0 ? 2 : 0);
#else
  const int jobs = QUERY_ROWS;
#endif
  KEEP_LOOP
  for (int r = subgroup_index(); r < jobs; r += SUBGROUPS) {
    if (r >= QUERY_ROWS) {
      append_row(h, 0, r > QUERY_ROWS);
    } else {
      float elements[LANE_ELEMENTS], scale;
      load_query(h, min(walk->group_row + r, last_row_of(h)), elements);
      SCALE_FOR_F16(elements, D, scale);
      FOR_LANE_ELEMENTS(i, d, D)((local ushort*)memory->queries[r])[d] = pack_half2(elements[i], 0.0f);
      if (subgroup_lane() == 0) memory->query_scales[r] = scale * h->geometry.scale;
    }
  }
  workers_barrier();
  load_first_tile(h, walk, false);
}

// Stores the warp's rows of the output, or with SPLITS leaves its sums in `memory`.
INLINE void walk_keys(const Head* h, Walk* walk, local AttentionMemory* memory) {
  const int warp = subgroup_index(), g = subgroup_lane() / 4, t = subgroup_lane() % 4;
  const int first = walk->first, end = walk->end, group_row = walk->group_row, warp_row = walk->warp_row;
  const int last_row = last_row_of(h);
  Keys* keys = &walk->keys;
  const Values* values = &walk->values;

  int rows[2];
  uint4 query[2][D / 32];
  float query_scale[2], tops[2] = {-INFINITY, -INFINITY}, totals[2] = {0.0f, 0.0f};
  UNROLL
  for (int side = 0; side < 2; ++side) {
    const int r = min(warp_row + 8 * side + g, QUERY_ROWS - 1);
    rows[side] = min(group_row + r, last_row), query_scale[side] = memory->query_scales[r];
    UNROLL
    for (int i = 0; i < D / 32; ++i) query[side][i] = side < HALVES ? memory->queries[r][4 * i + t] : 0;
  }
  float4 sums[2 * STEPS];
  UNROLL
  for (int i = 0; i < 2 * STEPS; ++i) sums[i] = 0.0f;

  KEEP_LOOP
  for (int tile = first; tile < end; tile += TILE_STRIDE) {
    float4 products[2] = {0.0f, 0.0f};
    UNROLL
    for (int i = 0; i < 2 * (D / 32); ++i) {
      const uint4 upper = query[0][i / 2], lower = query[1][i / 2], b = piece_halves(keys->pieces[i % 2][i / 2]);
      products[i % 2] = mma((uint4)(upper.x, lower.x, upper.y, lower.y), b.lo, products[i % 2]);
      products[i % 2] = mma((uint4)(upper.z, lower.z, upper.w, lower.w), b.hi, products[i % 2]);
    }

    uint weights[2][2] = {{0, 0}, {0, 0}};
    float rescales[2] = {1.0f, 1.0f};
    UNROLL
    for (int side = 0; side < HALVES; ++side) {
      const float4 own =
          side == 0 ? (float4)(products[0].lo, products[1].lo) : (float4)(products[0].hi, products[1].hi);
      float scores[4] = {own.x, own.y, own.z, own.w}, top = tops[side];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const int key = tile + lane_key(i);
        const float score = masked(h, rows[side], key, scores[i] * query_scale[side] * keys->scales[i]);
        scores[i] = key >= end || (keys->padding >> lane_key(i) & 1) ? -INFINITY : score;
        // The weights carry the values' scales, so the top counts those in.
        top = fmax(top, scores[i] + (exponent_of(keys->value_scales[i]) - WEIGHT_EXPONENT) * M_LN2_F);
      }
      top = fmax(top, subgroup_xor(top, 1));
      top = fmax(top, subgroup_xor(top, 2));
      rescales[side] = weight_of(tops[side], top);
      tops[side] = top, totals[side] *= rescales[side];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const float weight = weight_of(scores[i], top);
        totals[side] += weight, scores[i] = fmin(weight * keys->value_scales[i], 65504.0f);
      }
      weights[side][0] = pack_half2(scores[0], scores[1]), weights[side][1] = pack_half2(scores[2], scores[3]);
    }
    const int page = walk->next_page;
    if (tile + TILE_STRIDE < end) {
      load_keys(keys, h, page, tile + TILE_STRIDE, end);
      walk->next_page = page_at(h->pages, min(tile + 2 * TILE_STRIDE, end - 1));
    }

    const uint4 a = (uint4)(weights[0][0], weights[1][0], weights[0][1], weights[1][1]);
    const float4 rescale = (float4)(rescales[0], rescales[0], rescales[1], rescales[1]);
    UNROLL
    for (int i = 0; i < 2 * STEPS; ++i) {
      const int run = i / 2 / RUN, word = i / 2 % RUN;
      const uint2 b = (uint2)(value_halves(values->runs[0][run], values->runs[1][run], word, i % 2),
                              value_halves(values->runs[2][run], values->runs[3][run], word, i % 2));
      sums[i] = mma(a, b, sums[i] * rescale);
    }
    if (tile + TILE_STRIDE < end) load_values(&walk->values, h, page, tile + TILE_STRIDE, end);
  }

  UNROLL
  for (int side = 0; side < HALVES; ++side) {
    const int r = warp_row + 8 * side + g;
    totals[side] += subgroup_xor(totals[side], 1);
    totals[side] += subgroup_xor(totals[side], 2);
    if (group_row + r > last_row) continue;
#ifdef SPLITS
    local float4* to = memory->warp_sums[warp][r];
    const float factor = 1.0f;
    if (t == 0) memory->warp_weights[warp][r] = (float2)(tops[side], totals[side]);
#else
    global float4* to = (global float4*)output_of(h, group_row + r);
    const float total = final_total(h, group_row + r, tops[side], totals[side]);
    const float factor = total == 0.0f ? 0.0f : 1.0f / total;
#endif
    UNROLL
    for (int i = 0; i < 2 * STEPS; i += 4) {
      float8 both = side == 0 ? (float8)(sums[i].lo, sums[i + 1].lo, sums[i + 2].lo, sums[i + 3].lo)
                              : (float8)(sums[i].hi, sums[i + 1].hi, sums[i + 2].hi, sums[i + 3].hi);
#if defined(GATE_OFFSET) && !defined(SPLITS)
      both.even *= gates4(h, group_row + r, 4 * output_quad(i, 0));
      both.odd *= gates4(h, group_row + r, 4 * output_quad(i, 1));
#endif
      to[output_quad(i, 0)] = both.even * factor, to[output_quad(i, 1)] = both.odd * factor;
    }
  }
}

#ifdef SPLITS
typedef struct {
  float4 sum;
  float top, total;
} Combined;

// After a barrier: the warps' weighted sum for four elements of a row.
INLINE Combined combine_warps(local const AttentionMemory* memory, int row, int quad) {
  Combined all = {(float4)0.0f, -INFINITY, 0.0f};
  UNROLL
  for (int w = 0; w < SUBGROUPS; ++w) all.top = fmax(all.top, memory->warp_weights[w][row].x);
  UNROLL
  for (int w = 0; w < SUBGROUPS; ++w) {
    const float weight = weight_of(memory->warp_weights[w][row].x, all.top);
    all.total += weight * memory->warp_weights[w][row].y, all.sum += weight * memory->warp_sums[w][row][quad];
  }
  return all;
}
#endif
