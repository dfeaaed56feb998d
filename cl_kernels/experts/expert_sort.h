// A stable counting sort of rows by expert, into the table of sorted_rows.h.
//
// Each of `parts` work-groups counts all the rows for itself, and places its own run of them. So they exchange nothing,
// and one launch is enough. With ROUTED row r belongs to experts[r]; without it, the rows are shared out in order.
//
// Constants: EXPERTS, and those of sorted_rows.h.
#pragma once
#include "sorted_rows.h"

#define SORT_ARGUMENTS global const int *experts, global SortedRows *sorted, int rows, int most_tiles, int parts

typedef struct {
  int counts[EXPERTS], next_slots[EXPERTS], first_tiles[EXPERTS];
  // A value from each item.
  int line[GROUP_SIZE];
} SortSpace;

INLINE int expert_of(global const int* experts, int row, int rows) {
#ifdef ROUTED
  return clamp(experts[row], 0, EXPERTS - 1);
#else
  return row / (rows / EXPERTS);
#endif
}

#define KEYS_AT_ONCE 8

// Leaves in `next_slots` how many of each expert's rows come before `begin`, and in `counts` how many do not.
INLINE void count_rows(global const int* experts, int rows, int begin, local SortSpace* space) {
  for (int e = get_local_id(0); e < EXPERTS; e += GROUP_SIZE) space->counts[e] = space->next_slots[e] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int first = get_local_id(0); first < rows; first += KEYS_AT_ONCE * GROUP_SIZE) {
    int keys[KEYS_AT_ONCE];
    UNROLL
    for (int i = 0; i < KEYS_AT_ONCE; ++i) keys[i] = expert_of(experts, min(first + i * GROUP_SIZE, rows - 1), rows);
    UNROLL
    for (int i = 0; i < KEYS_AT_ONCE; ++i) {
      const int row = first + i * GROUP_SIZE;
      if (row < rows) atomic_inc((row < begin ? space->next_slots : space->counts) + keys[i]);
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

#define EXPERTS_AN_ITEM CEIL_DIV(EXPERTS, GROUP_SIZE)

// Completes the three tables, and gives the tiles up to the end of this item's experts.
INLINE int assign_tiles(local SortSpace* space) {
  const int item = get_local_id(0), begin = item * EXPERTS_AN_ITEM, end = min(begin + EXPERTS_AN_ITEM, EXPERTS);
  int tiles = 0;
  for (int e = begin; e < end; ++e) {
    space->counts[e] += space->next_slots[e];
    tiles += CEIL_DIV(space->counts[e], SORTED_TILE_ROWS);
  }
  space->line[item] = tiles;
  barrier(CLK_LOCAL_MEM_FENCE);
  tiles = 0;
  for (int other = 0; other < min(item, CEIL_DIV(EXPERTS, EXPERTS_AN_ITEM)); ++other) tiles += space->line[other];
  for (int e = begin; e < end; ++e) {
    space->first_tiles[e] = tiles;
    space->next_slots[e] += tiles * SORTED_TILE_ROWS;
    tiles += CEIL_DIV(space->counts[e], SORTED_TILE_ROWS);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return tiles;
}

// Tiles past the end go to the last expert.
INLINE int expert_of_tile(local const SortSpace* space, int tile) {
  int low = 0;
  for (int high = EXPERTS; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (space->first_tiles[middle] <= tile) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// All items of the work-group call it.
INLINE void sort_rows(SORT_ARGUMENTS, int part, local SortSpace* space) {
  const int item = get_local_id(0), turns = CEIL_DIV(rows, parts * GROUP_SIZE), begin = part * turns * GROUP_SIZE;
  count_rows(experts, rows, begin, space);
  const int tiles = assign_tiles(space);
  if (part == 0 && item == GROUP_SIZE - 1) sorted->tile_count = tiles;

  for (int slot = part * GROUP_SIZE + item; slot < most_tiles * SORTED_TILE_ROWS; slot += parts * GROUP_SIZE) {
    const int expert = expert_of_tile(space, slot / SORTED_TILE_ROWS), count = space->counts[expert];
    if (slot - space->first_tiles[expert] * SORTED_TILE_ROWS >= count) ROW_IN_SLOT(sorted, slot) = NO_ROW;
    if (slot % SORTED_TILE_ROWS == 0)
      TILE_OF_SLOT(sorted, slot)->expert = expert, TILE_OF_SLOT(sorted, slot)->expert_rows = count;
  }

  for (int turn = 0; turn < turns; ++turn) {
    const int row = begin + turn * GROUP_SIZE + item, expert = expert_of(experts, min(row, rows - 1), rows);
    space->line[item] = expert;
    barrier(CLK_LOCAL_MEM_FENCE);
    int slot = space->next_slots[expert];
    for (int other = 0; other < (row < rows ? item : 0); ++other) slot += space->line[other] == expert;
    if (row < rows) ROW_IN_SLOT(sorted, slot) = row;
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_inc(space->next_slots + expert);
  }
}
