// A stage of attention. Each row of the step attends on its own, to the keys up to its own. One work-group takes each
// split of a row's keys for one KV head, and then one warp merges each 16 elements of the result.
//
// Rows of one sequence see each other's keys. A work-group appends all that fall into its split, so some are written
// twice, with the same bits.
//
// Constants: those of attention.h; SLOTS, the splits of all rows together; TOKENS, the rows of one entry of the batch.
#pragma once
#define NEW_ROWS local
#define WINDOW h->window
#include "attention_walk.h"
#include "stages.h"

#define Q_INPUT 0
#define K_CACHE_INPUT 3
#define V_CACHE_INPUT 4
#define COSINES_INPUT 6
#define SINES_INPUT 7
#define Q_GAMMA_INPUT 8
#define K_GAMMA_INPUT 9
#define SINKS_INPUT 10

typedef struct {
  int window, page_group;
  float scale;
  // For q, k and v: the first column, and the width of the rows that they lie in.
  int starts[3], widths[3];
  int rotation_batch, rotation_token;
} AttentionKind;

constant AttentionKind attention_kinds[] = {ATTENTION_KINDS};
#define ATTENTION_KIND_COUNT (int)(sizeof(attention_kinds) / sizeof(AttentionKind))

// A row as a sequence of one query, and its splits: `splits` of `share` keys each, from slot `first_slot` on.
typedef struct {
  Sequence sequence;
  int earlier, rows_back, first_slot, splits, share;
} RowKeys;

#define NEW_QUADS ((GROUP + 2 * ROWS) * D / 4)

typedef struct {
  AttentionMemory walk;
  // The KV head's queries, then the key and the value of this row, of the row before it, and so on.
  float4 new_rows[NEW_QUADS];
} SplitMemory;

INLINE Head head_of_row(constant AttentionKind* kind, global const int* step, Sequence sequence) {
  Head h = {0};
  h.geometry.queries = TOKENS, h.geometry.scale = kind->scale, h.window = kind->window;
  h = with_sequence(h, step, sequence);
  h.pages += kind->page_group * sequence.table_size;
  h.geometry.rotation.start = h.batch * kind->rotation_batch + h.first_token * kind->rotation_token;
  h.geometry.rotation.token = kind->rotation_token;
  h.batch = h.first_token = 0;
  return h;
}

// For a warp whose lanes are the rows. A step may list one text's rows as several sequences, which need not lie side by
// side. What shows that another row is of the same text is that its new key falls into this row's pages.
INLINE void find_earlier_rows(const Head* h, RowKeys* own) {
  const int page = h->keys > 0 ? page_at(h->pages, h->past) : -1;
  UNROLL
  for (int other = 0; other < ROWS; ++other) {
    const int other_page = subgroup_get(page, other), position = subgroup_get(h->past, other),
              back = h->past - position;
    if (page < 0 || other_page < 0 || back < 1 || back >= ROWS || page_at(h->pages, position) != other_page) continue;
    own->earlier = max(own->earlier, back), own->rows_back |= (uint)((subgroup_lane() - other) & 15) << 4 * back;
  }
}

// A warp shares the slots out among the rows, by their lengths. A row that only fills the step up has no keys.
INLINE void share_slots(constant AttentionKind* kind, global const int* step, local RowKeys* rows) {
  const int row = subgroup_lane();
  RowKeys own = {{row, 1}};
  for (int i = 0; i < sequence_count(step); ++i) {
    const Sequence sequence = sequence_at(step, i);
    const int token = row - sequence.first_row;
    if (token < 0 || token >= sequence.rows || sequence.keys == 0) continue;
    own.sequence = sequence;
    own.sequence.first_row = row, own.sequence.rows = 1;
    own.sequence.past += token, own.sequence.keys = own.sequence.past + 1;
  }
  const Head h = head_of_row(kind, step, own.sequence);
  if (ROWS > 1) find_earlier_rows(&h, &own);
  const int granules = row < ROWS ? max(1, CEIL_DIV(end_key(&h, 0) - first_tile(&h, 0), TILE_STRIDE)) : 0;
  int share = CEIL_DIV(warp_sum(granules), SLOTS);
  while (warp_sum(min(CEIL_DIV(granules, share), SPLITS)) > SLOTS) share += CEIL_DIV(share, 8);
  share = max(share, CEIL_DIV(granules, SPLITS));
  own.splits = CEIL_DIV(granules, share), own.share = share * TILE_STRIDE;
  UNROLL
  for (int other = 0; other + 1 < ROWS; ++other) {
    const int splits = subgroup_get(own.splits, other);
    if (other < row) own.first_slot += splits;
  }
  if (row < ROWS) rows[row] = own;
}

INLINE void receive_new_rows(constant AttentionKind* kind, const Channel* inputs, const Head* h, int row,
                             local SplitMemory* memory) {
  enum { turns = CEIL_DIV(NEW_QUADS, WORKERS) };
  Channel from[turns];
  float4 quads[turns];
  UNROLL
  for (int i = 0; i < turns; ++i) {
    const int at = 4 * min(i * WORKERS + (int)get_local_id(0), NEW_QUADS - 1), vector = at / D - GROUP;
    const int which = vector < 0 ? 0 : 1 + vector % 2, back = vector < 0 ? 0 : min(vector / 2, h->earlier);
    from[i] = which == 0 ? inputs[0] : which == 1 ? inputs[1] : inputs[2];
    from[i].at += (row - rows_back(h, back)) * kind->widths[which] + kind->starts[which] +
                  (vector < 0 ? h->kv_head * GROUP * D + at : h->kv_head * D + at % D);
  }
  RECEIVE(quads, turns, from[i], i, 0);
  UNROLL
  for (int i = 0; i < turns; ++i) {
    if (i * WORKERS + get_local_id(0) < NEW_QUADS)
      memory->new_rows[i * WORKERS + get_local_id(0)] = untagged(from[i], quads[i]);
  }
  workers_barrier();
}

// A split's sums for one head, then its top score, the sum of its weights, and the bit of the top that the tag took.
INLINE int partial_at(int slot, int head) { return (head * SLOTS + slot) * (D + 8); }

INLINE float reciprocal_or_0(float x) { return x == 0.0f ? 0.0f : 1.0f / x; }

// As final_total, for a head of any KV head.
INLINE float final_total_of(global const float* sinks, int head, float top, float total) {
  Head h = {0};
  h.sinks = sinks, h.kv_head = head / GROUP;
  return final_total(&h, head % GROUP, top, total);
}

INLINE void send_split(global const float* sinks, int kv_head, int row, int slot, bool alone, Channel partials,
                       Channel output, local const SplitMemory* memory) {
  KEEP_LOOP
  for (uint i = 4 * get_local_id(0); i < GROUP * D; i += 4 * WORKERS) {
    const int head = kv_head * GROUP + i / D, d = i % D;
    const Combined all = combine_warps(&memory->walk, i / D, d / 4);
    if (alone) {
      send4_to(output, (row * HEADS + head) * D + d,
               all.sum * reciprocal_or_0(final_total_of(sinks, head, all.top, all.total)));
    } else {
      send4_to(partials, partial_at(slot, head) + d, all.sum);
      if (d < 8)
        send4_to(partials, partial_at(slot, head) + D + d,
                 (float4)(all.top, all.total, as_float(as_uint(all.top) << 31), 0.0f));
    }
  }
}

INLINE void attend(Stage stage, global const int* step, local const RowKeys* rows, int job, local SplitMemory* memory) {
  constant AttentionKind* kind = attention_kinds + kind_of(stage);
  const int slot = job / KV_HEADS;
  int row = 0;
  UNROLL
  for (int other = 1; other < ROWS; ++other) row += rows[other].first_slot <= slot;
  Head h = head_of_row(kind, step, rows[row].sequence);
  h.kv_head = job % KV_HEADS, h.earlier = ROWS == 1 ? 0 : rows[row].earlier;
  h.rows_back = ROWS == 1 ? 0 : rows[row].rows_back;
  h.q = (local const float*)memory->new_rows, h.new_k = h.q + GROUP * D, h.new_v = h.new_k + D;
  h.geometry.q.start = -h.kv_head * GROUP * D, h.geometry.q.head = D;
  h.geometry.k.token = h.geometry.v.token = -2 * D;
  h.k = buffer_of(stage, K_CACHE_INPUT), h.v = buffer_of(stage, V_CACHE_INPUT);
  h.cosines = buffer_of(stage, COSINES_INPUT), h.sines = buffer_of(stage, SINES_INPUT);
  h.q_gamma = buffer_of(stage, Q_GAMMA_INPUT), h.k_gamma = buffer_of(stage, K_GAMMA_INPUT);

  const int first = first_tile(&h, 0) + (slot - rows[row].first_slot) * rows[row].share;
  Walk walk;
  walk.group_row = walk.warp_row = 0;
  walk.first = first + 16 * subgroup_index(), walk.end = min(first + rows[row].share, end_key(&h, 0));
  load_first_tile(&h, &walk, true);
  const Channel inputs[3] = {channel_of(stage, Q_INPUT), channel_of(stage, Q_INPUT + 1),
                             channel_of(stage, Q_INPUT + 2)};
  receive_new_rows(kind, inputs, &h, row, memory);
  stage_queries(&h, &walk, &memory->walk);
  walk_keys(&h, &walk, &memory->walk);
  const Channel partials = channel_of(stage, PARTIALS_BUFFER), output = channel_of(stage, OUTPUT_BUFFER);
  workers_barrier();
  send_split(buffer_of(stage, SINKS_INPUT), h.kv_head, row, slot, rows[row].splits == 1, partials, output, memory);
  workers_barrier();
}

// A warp merges the 16 elements of a row from `first` on. Its eight lane groups take TURNS splits each.
#define DEFINE_MERGE(name, TURNS)                                                                                   \
  INLINE void name(global const float* sinks, int row, uint first, int first_slot, int splits, Channel partials,    \
                   Channel output) {                                                                                \
    const int g = subgroup_lane() / 4, t = subgroup_lane() % 4;                                                     \
    float4 parts[2 * TURNS], sum = 0.0f;                                                                            \
    RECEIVE(                                                                                                        \
        parts, 2 * TURNS, partials, i,                                                                              \
        partial_at(first_slot + min(i / 2 * 8 + g, splits - 1), first / D) + (i % 2 == 0 ? first % D + 4 * t : D)); \
    float top = -INFINITY, total = 0.0f;                                                                            \
    UNROLL                                                                                                          \
    for (int i = 1; i < 2 * TURNS; i += 2) {                                                                        \
      parts[i].x = as_float((as_uint(parts[i].x) & ~1u) | as_uint(parts[i].z) >> 31);                               \
      top = fmax(top, parts[i].x);                                                                                  \
    }                                                                                                               \
    top = fmax(top, subgroup_xor(top, 4)), top = fmax(top, subgroup_xor(top, 8));                                   \
    top = fmax(top, subgroup_xor(top, 16));                                                                         \
    UNROLL                                                                                                          \
    for (int i = 1; i < 2 * TURNS; i += 2) {                                                                        \
      const float weight = i / 2 * 8 + g < splits ? weight_of(parts[i].x, top) : 0.0f;                              \
      sum += weight * untagged(partials, parts[i - 1]), total += weight * untagged(partials, parts[i]).y;           \
    }                                                                                                               \
    send_merged(sinks, output, row, first, sum, top, total);                                                        \
  }

INLINE void send_merged(global const float* sinks, Channel output, int row, int first, float4 sum, float top,
                        float total) {
  UNROLL
  for (int mask = 4; mask < 32; mask *= 2) {
    sum += (float4)(subgroup_xor(sum.x, mask), subgroup_xor(sum.y, mask), subgroup_xor(sum.z, mask),
                    subgroup_xor(sum.w, mask));
    total += subgroup_xor(total, mask);
  }
  total = final_total_of(sinks, first / D, top, total);
  if (subgroup_lane() < 4)
    send4_to(output, row * HEADS * D + first + 4 * subgroup_lane(), sum * reciprocal_or_0(total));
}

DEFINE_MERGE(merge_few, 1)
DEFINE_MERGE(merge_many, CEIL_DIV(SPLITS, 8))

#define SLICES (HEADS * D / 16)

INLINE void run_attention(Stage stage, Residents place, global const int* step, local const RowKeys* rows,
                          local SplitMemory* memory) {
  const int slots = rows[ROWS - 1].first_slot + rows[ROWS - 1].splits;
  FOR_JOBS(job, place, KV_HEADS * slots) attend(stage, step, rows, job, memory);
  if (slots == ROWS) return;
  // From the other end, where work-groups are idle if any are.
  place.rank = place.size - 1 - place.rank;
  const Channel partials = channel_of(stage, PARTIALS_BUFFER), output = channel_of(stage, OUTPUT_BUFFER);
  global const float* sinks = buffer_of(stage, SINKS_INPUT);
  FOR_JOBS(job, place, CEIL_DIV(ROWS * SLICES, SUBGROUPS)) {
    const uint slice = job * SUBGROUPS + subgroup_index(), row = min(slice / SLICES, ROWS - 1u);
    const int splits = slice < ROWS * SLICES ? rows[row].splits : 1;
    if (splits > 8) {
      merge_many(sinks, row, slice % SLICES * 16, rows[row].first_slot, splits, partials, output);
    } else if (splits > 1) {
      merge_few(sinks, row, slice % SLICES * 16, rows[row].first_slot, splits, partials, output);
    }
    workers_barrier();
  }
}
