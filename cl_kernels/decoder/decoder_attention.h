// A layer's attention in decoder_persistent_mma. One work-group takes each split of a KV head's keys, and then one
// merges the splits of each head. Both count from the last resident work-group, which has the least of the products.
#pragma once
#define NEW_ROWS local
#include "attention_walk.h"
#include "decoder.h"

#define NEW_QUADS ((GROUP + 2) * D / 4)

typedef struct {
  AttentionMemory walk;
  // The KV head's queries, its key and its value.
  float4 new_rows[NEW_QUADS];
} SplitMemory;

// What is the same for all layers.
typedef struct {
  global const int* step;
  global const float *cosines, *sines;
  // The step's first, whose one row is this token.
  Sequence sequence;
} Token;

INLINE Head head_in_layer(int kv_head, Token token, local const Layer* buffers, local SplitMemory* memory) {
  local const float* rows = (local const float*)memory->new_rows;
  Head h = {
      rows, rows + GROUP * D, rows + (GROUP + 1) * D, token.cosines, token.sines, buffers->q_gamma, buffers->k_gamma,
      0,    buffers->k_cache, buffers->v_cache};
  h.geometry.q.start = -kv_head * GROUP * D, h.geometry.q.head = D;
  h.geometry.queries = 1, h.geometry.scale = SCORE_SCALE, h.kv_head = kv_head;
  token.sequence.first_row = 0, token.sequence.rows = 1, token.sequence.keys = token.sequence.past + 1;
  return with_sequence(h, token.step, token.sequence);
}

INLINE void receive_new_rows(int kv_head, global float* exchange, uint tag, local SplitMemory* memory) {
  int offsets[CEIL_DIV(NEW_QUADS, WORKERS)];
  float4 quads[CEIL_DIV(NEW_QUADS, WORKERS)];
  UNROLL
  for (int i = 0; i < CEIL_DIV(NEW_QUADS, WORKERS); ++i) {
    const int at = 4 * min(i * WORKERS + (int)get_local_id(0), NEW_QUADS - 1), row = at / D;
    offsets[i] =
        row < GROUP ? Q_START + kv_head * GROUP * D + at : (row == GROUP ? K_START : V_START) + kv_head * D + at % D;
  }
  receive(quads, exchange + matrices[QKV].output_at, offsets, CEIL_DIV(NEW_QUADS, WORKERS), tag);
  UNROLL
  for (int i = 0; i < CEIL_DIV(NEW_QUADS, WORKERS); ++i) {
    if (i * WORKERS + get_local_id(0) < NEW_QUADS) memory->new_rows[i * WORKERS + get_local_id(0)] = quads[i];
  }
  workers_barrier();
}

// A split's sums for one head, then its top score, the sum of its weights, and the bit of the top that the tag took.
INLINE int partial_at(int head, int split) { return PARTIALS_AT + (head * SPLITS + split) * (D + 8); }

INLINE float reciprocal_or_0(float x) { return x == 0.0f ? 0.0f : 1.0f / x; }

INLINE void send_split(int kv_head, Split split, global float* exchange, uint tag, local const SplitMemory* memory) {
  KEEP_LOOP
  for (uint i = 4 * get_local_id(0); i < GROUP * D; i += 4 * WORKERS) {
    const int head = kv_head * GROUP + i / D, d = i % D;
    const Combined all = combine_warps(&memory->walk, i / D, d / 4);
    if (split.count == 1) {
      send4(exchange + matrices[ATTENTION_OUTPUT].input_at + head * D + d, all.sum * reciprocal_or_0(all.total), tag);
    } else {
      global float* partial = exchange + partial_at(head, split.index);
      send4(partial + d, all.sum, tag);
      if (d < 8) send4(partial + D + d, (float4)(all.top, all.total, as_float(as_uint(all.top) << 31), 0.0f), tag);
    }
  }
}

// A warp merges the 16 elements from `first` on. Its eight lane groups take `turns` splits each, which is a constant.
INLINE void merge_slice(uint first, int splits, int turns, global float* exchange, uint tag) {
  const int g = subgroup_lane() / 4, t = subgroup_lane() % 4;
  int offsets[MOST_VECTORS];
  float4 parts[MOST_VECTORS], sum = 0.0f;
  FOR_VECTORS(i, 2 * turns)
  offsets[i] = partial_at(first / D, min(i / 2 * 8 + g, splits - 1)) + (i % 2 == 0 ? first % D + 4 * t : D);
  receive(parts, exchange, offsets, 2 * turns, tag);
  float top = -INFINITY, total = 0.0f;
  FOR_VECTORS(i, 2 * turns) {
    if (i % 2 == 0) continue;
    parts[i].x = as_float(as_uint(parts[i].x) | as_uint(parts[i].z) >> 31);
    top = fmax(top, parts[i].x);
  }
  UNROLL
  for (int mask = 4; mask < 32; mask *= 2) top = fmax(top, subgroup_xor(top, mask));
  FOR_VECTORS(i, 2 * turns) {
    if (i % 2 == 0) continue;
    const float weight = i / 2 * 8 + g < splits ? weight_of(parts[i].x, top) : 0.0f;
    sum += weight * parts[i - 1], total += weight * parts[i].y;
  }
  UNROLL
  for (int mask = 4; mask < 32; mask *= 2) {
    sum += (float4)(subgroup_xor(sum.x, mask), subgroup_xor(sum.y, mask), subgroup_xor(sum.z, mask),
                    subgroup_xor(sum.w, mask));
    total += subgroup_xor(total, mask);
  }
  if (g == 0) send4(exchange + matrices[ATTENTION_OUTPUT].input_at + first + 4 * t, sum * reciprocal_or_0(total), tag);
}

INLINE void run_attention(int layer, Residents residents, Token token, local const Layer* buffers,
                          global float* exchange, local SplitMemory* memory) {
  const uint tag = tag_of(layer);
  const Head any = head_in_layer(0, token, buffers, memory);
  const int splits = share_keys(&any, TILE_STRIDE, 0).count;
  KEEP_LOOP
  for (int job = residents.size - 1 - residents.rank; job < KV_HEADS * splits; job += residents.size) {
    const Head h = head_in_layer(job % KV_HEADS, token, buffers, memory);
    const Split split = share_keys(&h, TILE_STRIDE, job / KV_HEADS);
    Walk walk;
    walk.group_row = walk.warp_row = 0, walk.first = split.first + 16 * subgroup_index(), walk.end = split.end;
    load_first_tile(&h, &walk, true);
    receive_new_rows(h.kv_head, exchange, tag, memory);
    stage_queries(&h, &walk, &memory->walk);
    walk_keys(&h, &walk, &memory->walk);
    workers_barrier();
    send_split(h.kv_head, split, exchange, tag, memory);
    workers_barrier();
  }
  if (splits == 1) return;
  KEEP_LOOP
  for (int first = 16 * ((residents.size - 1 - residents.rank) * SUBGROUPS + subgroup_index()); first < HEADS * D;
       first += 16 * SUBGROUPS * residents.size) {
    if (splits <= 8) {
      merge_slice(first, splits, 1, exchange, tag);
    } else {
      merge_slice(first, splits, CEIL_DIV(SPLITS, 8), exchange, tag);
    }
  }
  workers_barrier();
}
