// The kinds of attention in a region, and how a step's keys are cut into jobs. Each row of the step attends on its own,
// to the keys up to its own. A job is one split of a row's keys for one KV head.
//
// Constants: those of attention.h; SLOTS, the splits of all rows together; TOKENS, the rows of one entry of the batch;
// SPLIT_BYTES, about the least of the cache that a split reads.
#pragma once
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

// A split's keys are a multiple of this.
#define GRANULE (16 * clamp(SPLIT_BYTES / (32 * D * KV_BYTES), 1, SUBGROUPS))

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
  // So many tokens before its own are new too. `rows_back` has four signed bits for each.
  int earlier, rows_back;
  int first_slot, splits, share;
} RowKeys;

// How many rows before this one lies the token that comes `back` before it in the text.
INLINE int rows_back(local const RowKeys* keys, int back) { return (int)(keys->rows_back << (28 - 4 * back)) >> 28; }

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
  const int keys = end_key(&h, 0) - first_tile(&h, 0);
  // Keys that the warps take in one turn are not worth a merge.
  const int granules = row >= ROWS ? 0 : keys <= TILE_STRIDE ? 1 : CEIL_DIV(keys, GRANULE);
  int share = CEIL_DIV(warp_sum(granules), SLOTS);
  while (warp_sum(min(CEIL_DIV(granules, share), SPLITS)) > SLOTS) share += CEIL_DIV(share, 8);
  share = max(share, CEIL_DIV(granules, SPLITS));
  own.splits = CEIL_DIV(granules, share), own.share = own.splits > 1 ? share * GRANULE : keys;
  UNROLL
  for (int other = 0; other + 1 < ROWS; ++other) {
    const int splits = subgroup_get(own.splits, other);
    if (other < row) own.first_slot += splits;
  }
  if (row < ROWS) rows[row] = own;
}

INLINE int slot_count(local const RowKeys* rows) { return rows[ROWS - 1].first_slot + rows[ROWS - 1].splits; }

typedef struct {
  int row, slot, first_key, end_key;
} KeyJob;

// For a whole warp. The head is no part of the job, since NVIDIA's compiler keeps a struct of that size in memory.
INLINE KeyJob key_job(Stage stage, global const int* step, local const RowKeys* rows, int number, Head* h) {
  const int slot = number / KV_HEADS;
  int row = 0;
  UNROLL
  for (int other = 1; other < ROWS; ++other) row += rows[other].first_slot <= slot;
  *h = head_of_row(attention_kinds + kind_of(stage), step, rows[row].sequence);
  h->kv_head = number % KV_HEADS, h->k = buffer_of(stage, K_CACHE_INPUT), h->v = buffer_of(stage, V_CACHE_INPUT);
  const int first = first_tile(h, 0) + (slot - rows[row].first_slot) * rows[row].share;
  return (KeyJob){row, slot, first, min(first + rows[row].share, end_key(h, 0))};
}
