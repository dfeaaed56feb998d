// FlashAttention without a KV cache, on tensor cores. q, k and v are narrow tensors (narrow.h) in which a piece is one
// head of one token. The output is [batch][query][head][HEAD_DIM] in f32, or a narrow tensor, or both.
//
// A work-group takes 16 queries for each warp, of one head, and walks the keys 64 at a time with an online softmax. A
// boolean mask hides where it is false, and an f32 one is added to the scores. A query that sees no key gives zeros.
//
// Constants: HEAD_DIM, PIECE (that, padded to a multiple of 16), STAGES (1 or 2), CAUSAL, WIDE_OUTPUT, NARROW_OUTPUT,
// and with a mask MASK_TYPE and MASK_IN_VECTORS (16 keys from a multiple of 16 on are in aligned vectors).
#define QUICK_FUNCTIONS
#include "functions.h"
#include "narrow.h"

#define KEYS 64
#define STEPS (PIECE / 16)
// An odd pitch keeps eight rows in different banks.
#define PITCH (PIECE_VECTORS + 1)

// Where a head's first token lies, and where the tensor ends, in pieces.
typedef struct {
  long first, batch, head, pieces;
} Heads;

typedef struct {
  Heads q, k, v;
  long mask_batch, mask_head, mask_query, mask_key;
  int batch, heads, queries, keys;
  float scale;
} Geometry;

typedef struct {
  global const uint4* vectors;
  global const float* scales;
} Tokens;

INLINE Tokens locate_tokens(global const uint4* narrow, Heads heads, int batch, int head) {
  const long first = heads.first + batch * heads.batch + head * heads.head;
  const Tokens tokens = {narrow + first * PIECE_VECTORS, scales_after(narrow, heads.pieces) + first};
  return tokens;
}

// Keys or values. Row 8o + 2t + e holds key 16t + 2o + e, so that a lane's scores are those of 16 neighbouring keys,
// whose scales and mask it reads in vectors.
typedef struct {
  uint4 rows[KEYS * PITCH];
  float4 scales[KEYS / 4];
} Block;

// Keys past the end repeat the last.
INLINE void fetch_block(local Block* block, Tokens tokens, int first, int keys) {
  UNROLL
  for (uint turn = 0; turn < CEIL_DIV(KEYS * PIECE_VECTORS, GROUP_SIZE); ++turn) {
    const uint i = turn * GROUP_SIZE + get_local_id(0) % GROUP_SIZE, key = i / PIECE_VECTORS;
    if (key < KEYS) {
      copy_async(block->rows + (key % 16 / 2 * 8 + key / 16 * 2 + key % 2) * PITCH + i % PIECE_VECTORS,
                 tokens.vectors + (size_t)min(first + (int)key, keys - 1) * PIECE_VECTORS + i % PIECE_VECTORS);
    }
  }
  const int key = get_local_id(0);
  copy_float_async(key < KEYS, (local float*)block->scales + key, tokens.scales + min(first + key, keys - 1));
}

// Of the keys that this lane has in an octet of scores, for both its rows.
INLINE float4 scales_of(local const Block* block, int octet) {
  const float4 four = block->scales[subgroup_lane() % 4 * 4 + octet / 2];
  return octet % 2 == 0 ? four.xyxy : four.zwzw;
}

#ifdef MASK_TYPE
#define MASK_BYTES sizeof(STORED(MASK_TYPE))

// The entries of one query for this lane's 16 keys, as stored.
typedef struct {
  uint4 vectors[MASK_BYTES];
} Mask;

INLINE Mask load_mask(global const STORED(MASK_TYPE) * row, int first, Geometry geometry) {
  Mask mask;
  UNROLL
  for (int i = 0; i < MASK_BYTES; ++i) {
#if MASK_IN_VECTORS
    mask.vectors[i] = ((global const uint4*)(row + min(first, geometry.keys - 16)))[i];
#else
#define ENTRY(j) row[min(first + (j), geometry.keys - 1) * geometry.mask_key]
#define WORD(j)                                                                                              \
  (MASK_BYTES == 4 ? as_uint((float)ENTRY(4 * i + j))                                                        \
                   : as_uint((uchar4)((uchar)ENTRY(4 * j), (uchar)ENTRY(4 * j + 1), (uchar)ENTRY(4 * j + 2), \
                                      (uchar)ENTRY(4 * j + 3))))
    mask.vectors[i] = (uint4)(WORD(0), WORD(1), WORD(2), WORD(3));
#endif
  }
  return mask;
}

INLINE float masked(float score, const Mask* mask, int key) {
  const int at = key * MASK_BYTES / 4;
  const uint4 v = mask->vectors[at / 4];
  const uint word = at % 4 == 0 ? v.x : at % 4 == 1 ? v.y : at % 4 == 2 ? v.z : v.w;
  if (MASK_BYTES == 4) return score + as_float(word);
  return (word & 255u << key % 4 * 8) != 0 ? score : -INFINITY;
}
#else
#define MASK_TYPE boolean
#define NO_MASK
#endif

INLINE float2 rows_max(float4 v) { return (float2)(row_max(fmax(v.x, v.y)), row_max(fmax(v.z, v.w))); }
INLINE float2 exponentials(float2 v) { return (float2)(exponential(v.x), exponential(v.y)); }

// Of a lane's two queries. The sums of values are kept divided by `unit`, a power of two that follows the largest
// weight times its value's scale, so that f16 holds those products whatever the sizes of the values.
typedef struct {
  float2 top, total, peak, unit;
} Softmax;

// Turns scores into the weights of narrow values, and gives what the earlier sums must be multiplied by.
INLINE float2 weigh(Softmax* state, float4* scores, local const Block* values) {
  float4 largest = scores[0];
  UNROLL
  for (int i = 1; i < 8; ++i) largest = fmax(largest, scores[i]);
  const float2 top = fmax(state->top, rows_max(largest)), base = select(top, (float2)0.0f, top == -INFINITY);
  const float2 decay = exponentials(state->top - base);
  float4 totals = 0.0f;
  largest = 0.0f;
  UNROLL
  for (int i = 0; i < 8; ++i) {
    const float4 weights = (float4)(exponentials(scores[i].lo - base.x), exponentials(scores[i].hi - base.y));
    totals += weights;
    scores[i] = weights * scales_of(values, i);
    largest = fmax(largest, scores[i]);
  }
  const float2 peak = fmax(state->peak * decay, rows_max(largest)), decayed_unit = state->unit * decay;
  const float2 unit = (float2)(scale_for(peak.x), scale_for(peak.y)), by = (float2)(inverse(unit.x), inverse(unit.y));
  UNROLL
  for (int i = 0; i < 8; ++i) scores[i] *= by.xxyy;
  const Softmax next = {top, state->total * decay + totals.xz + totals.yw, peak, unit};
  *state = next;
  return decayed_unit * by;
}

KERNEL dense_attention_mma(global const uint4* restrict q, global const uint4* restrict k,
                           global const uint4* restrict v, global const STORED(MASK_TYPE) * restrict mask,
                           global float* restrict y, global uint4* restrict narrow_y, Geometry geometry) {
  local Block blocks[STAGES][2];
  const int lane = subgroup_lane(), t = lane % 4, tiles = CEIL_DIV(geometry.queries, 16 * SUBGROUPS);
  const uint group = get_group_id(0);
  const int head = group / tiles % geometry.heads, batch = group / tiles / geometry.heads;
  const int first_of_group = group % tiles * 16 * SUBGROUPS, first_query = first_of_group + 16 * subgroup_index();
  const int2 query = min(first_query + lane / 4 + (int2)(0, 8), geometry.queries - 1);
  const int end = CAUSAL ? min(geometry.keys, first_of_group + 16 * SUBGROUPS) : geometry.keys;
  const Tokens queries = locate_tokens(q, geometry.q, batch, head), keys = locate_tokens(k, geometry.k, batch, head),
               values = locate_tokens(v, geometry.v, batch, head);
#define FETCH(stage, first)                                       \
  if ((first) < end) {                                            \
    fetch_block(&blocks[stage][0], keys, first, geometry.keys);   \
    fetch_block(&blocks[stage][1], values, first, geometry.keys); \
  }                                                               \
  close_copy_batch()
  FETCH(0, 0);

  uint4 a[STEPS];
  global const uint* upper = (global const uint*)(queries.vectors + (size_t)query.x * PIECE_VECTORS) + t;
  global const uint* lower = (global const uint*)(queries.vectors + (size_t)query.y * PIECE_VECTORS) + t;
  UNROLL
  for (int i = 0; i < STEPS; ++i) a[i] = (uint4)(upper[8 * i], lower[8 * i], upper[8 * i + 4], lower[8 * i + 4]);
  const float2 query_scale = (float2)(queries.scales[query.x], queries.scales[query.y]) * geometry.scale;
  mask += batch * geometry.mask_batch + head * geometry.mask_head;

  float4 sums[2 * STEPS];
  UNROLL
  for (int i = 0; i < 2 * STEPS; ++i) sums[i] = 0.0f;
  Softmax state = {(float2)-INFINITY, (float2)0.0f, (float2)0.0f, (float2)0.0f};
  KEEP_LOOP
  for (int first = 0, stage = 0; first < end; first += KEYS, stage = STAGES - 1 - stage) {
    const int own_key = first + 16 * t;
#ifndef NO_MASK
    const Mask masks[2] = {load_mask(mask + query.x * geometry.mask_query, own_key, geometry),
                           load_mask(mask + query.y * geometry.mask_query, own_key, geometry)};
#endif
    WAIT_FOR_COPIES(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (STAGES == 2) {
      FETCH(STAGES - 1 - stage, first + KEYS);
    }

    if (first_query < geometry.queries) {
      float4 scores[8];
      UNROLL
      for (int i = 0; i < 8 * STEPS; i += 2) {
        const int step = i / 8, octet = i % 8;
        const uint4 b = read_fragments(blocks[stage][0].rows,
                                       (8 * (octet + lane / 16) + lane % 8) * PITCH + 2 * step + lane / 8 % 2);
        scores[octet] = mma(a[step], b.lo, step == 0 ? 0.0f : scores[octet]);
        scores[octet + 1] = mma(a[step], b.hi, step == 0 ? 0.0f : scores[octet + 1]);
      }
      UNROLL
      for (int i = 0; i < 8; ++i) {
        const float4 s = scores[i] * (query_scale.xxyy * scales_of(&blocks[stage][0], i));
#ifdef NO_MASK
        scores[i] = s;
#else
        scores[i] = (float4)(masked(s.x, masks, 2 * i), masked(s.y, masks, 2 * i + 1), masked(s.z, masks + 1, 2 * i),
                             masked(s.w, masks + 1, 2 * i + 1));
#endif
      }
      if (first + KEYS > (CAUSAL ? min(geometry.keys, first_query) : geometry.keys)) {
        const int2 seen = (CAUSAL ? min(query + 1, geometry.keys) : (int2)geometry.keys) - own_key;
        UNROLL
        for (int i = 0; i < 8; ++i)
          scores[i] = select((float4)-INFINITY, scores[i], 2 * i + (int4)(0, 1, 0, 1) < seen.xxyy);
      }

      const float2 factor = weigh(&state, scores, &blocks[stage][1]);
      UNROLL
      for (int i = 0; i < 2 * STEPS; ++i) sums[i] *= factor.xxyy;
      UNROLL
      for (int step = 0; step < 4; ++step) {
        const uint4 weights = (uint4)(pack_half4(scores[2 * step]), pack_half4(scores[2 * step + 1]));
        UNROLL
        for (int i = 0; i < 2 * STEPS; i += 2) {
          const uint4 b =
              read_transposed_fragments(blocks[stage][1].rows, (16 * step + lane % 16) * PITCH + i + lane / 16);
          sums[i] = mma(weights, b.lo, sums[i]);
          sums[i + 1] = mma(weights, b.hi, sums[i + 1]);
        }
      }
    }

    if (STAGES == 1) {
      barrier(CLK_LOCAL_MEM_FENCE);
      FETCH(0, first + KEYS);
    }
  }

  const float2 total = (float2)(row_sum(state.total.x), row_sum(state.total.y));
  const float2 factor = select(state.unit / total, (float2)0.0f, total == 0.0f);
  const int count = geometry.queries - first_query;
  const size_t first_row = (size_t)batch * geometry.queries + first_query;
  UNROLL
  for (int i = 0; i < 2 * STEPS; ++i) {
    sums[i] *= factor.xxyy;
    const int column = 8 * i + 2 * t;
    if (!WIDE_OUTPUT || column >= HEAD_DIM) continue;
    global float* to = y + ((first_row + lane / 4) * geometry.heads + head) * HEAD_DIM + column;
    if (lane / 4 < count) *(global float2*)to = sums[i].lo;
    if (lane / 4 + 8 < count) *(global float2*)(to + (size_t)8 * geometry.heads * HEAD_DIM) = sums[i].hi;
  }
#if NARROW_OUTPUT
  barrier(CLK_LOCAL_MEM_FENCE);
  const size_t rows = (size_t)geometry.batch * geometry.queries;
  store_pieces(narrow_y, geometry.heads * rows, head * rows + first_row, count, sums,
               (local uint4*)blocks + 128 * subgroup_index());
#endif
}
