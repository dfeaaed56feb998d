// The paged KV cache, and the step that says which pages a launch uses. kernel_selector/attention/kv_format.hpp and
// graph/kv/step.hpp describe the same for the host.
//
// A pool holds one layer's keys, or its values, as [page][KV_HEADS][PAGE_TOKENS rows, then their scales]. A row stands
// for (element - KV_ZERO) * scale, and f32 rows have no scales. Constants: PAGE_TOKENS, KV_HEADS, KV_TYPE, KV_BYTES.
#pragma once
#include "common.h"

typedef STORED(KV_TYPE) Cached;
#define SCALED_CACHE (KV_BYTES < 4)
#define KV_ZERO (KV_BYTES == 1 ? 128.0f : 0.0f)

// The rows of a page follow each other, and so do their scales.
typedef struct {
  global Cached* elements;
  global float* scale;
} KvRow;

INLINE int page_at(global const int* page_table, int position) { return page_table[(uint)position / PAGE_TOKENS]; }

// `page` is page_at(position), which a caller may load ahead.
INLINE KvRow kv_row(global Cached* pool, int dim, int page, int position, int head) {
  const uint elements = PAGE_TOKENS * dim, slot = (uint)position % PAGE_TOKENS;
  global Cached* first =
      pool + (size_t)(uint)(page * KV_HEADS + head) * (elements + (SCALED_CACHE ? PAGE_TOKENS * 4 / KV_BYTES : 0));
  const KvRow row = {first + slot * dim, (global float*)(first + elements) + slot};
  return row;
}

// The fields that end in _at count words from the step's start.
typedef struct {
  // Its new tokens among the rows of the step, and how many rows the sequences before it in the list have.
  int first_row, rows, rows_before;
  // The tokens in its pages before the step and after it. Rows that only fill the step up have no keys.
  int past, keys;
  // A table of `table_size` pages for each page group.
  int tables_at, table_size;
  // A bit for each key, set if no query sees it; 0 without any such key.
  int padding_at;
} Sequence;

#define STEP_HEADER_WORDS 8

INLINE int sequence_count(global const int* step) { return step[0]; }

INLINE Sequence sequence_at(global const int* step, int index) {
  global const int4* words = (global const int4*)(step + STEP_HEADER_WORDS) + 2 * index;
  const int4 low = words[0], high = words[1];
  const Sequence sequence = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  return sequence;
}

// As nibble::LookAhead. A step lists one for each sequence if any of them looks ahead.
enum { LOOK_AHEAD_NEVER, LOOK_AHEAD_IN_WINDOWS, LOOK_AHEAD_EVERYWHERE };

INLINE int look_ahead_of(global const int* step, int index) { return step[step[4] + index]; }
