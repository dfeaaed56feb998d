// The grouped GEMM on Hopper's tensor cores: fc_tiled_wgmma's ring and consumers, over the tiles of sorted_rows.h.
//
// The producers gather a tile's rows as they fill the ring, so no sorted copy of them is made. Every tile is cut along
// K into the same `splits` segments, and the work-groups take turns at those. Unlike with stream-K, a row's bits then
// do not depend on where the other rows were routed.
//
// Constants: SPLITS_K (whether `splits` may be more than 1), and those of fc_wgmma_consumer.h and sorted_rows.h, with
// WGMMA_N equal to SORTED_TILE_ROWS.
#include "fc_wgmma_consumer.h"

typedef struct {
  global const SortedRows* sorted;
  uint row_tiles, splits;
} Schedule;

INLINE bool find_segment(Schedule schedule, uint index, Segment* segment) {
  const uint part = index % schedule.splits;
  segment->tile = index / schedule.splits;
  segment->begin = part * CHUNKS / schedule.splits, segment->end = (part + 1) * CHUNKS / schedule.splits;
  return segment->tile < schedule.row_tiles * COLUMN_TILES;
}

INLINE Sources sources_of(Schedule schedule, uint tile, int producer, Operand operand, global const uchar* weights) {
  const uint2 at = locate_tile(tile, schedule.row_tiles, COLUMN_TILES);
  global const RowTile* row_tile = ROW_TILE(schedule.sorted, at.x);
  Sources from = {operand, weights, at, row_tile->expert * (EXPERT_STRIDE / 16), row_tile->expert_rows <= WGMMA_N};
  UNROLL
  for (int turn = 0; turn < GATHER_TURNS; ++turn) {
    const int column = gathered_column(producer, turn);
    from.rows[turn] = column < WGMMA_N ? row_tile->rows[column] : NO_ROW;
  }
  return from;
}

// They arrive with the next chunk, so the consumers need not follow the table when they finish a tile.
INLINE void load_targets(local Targets* targets, Schedule schedule, int producer, const Sources* from) {
  UNROLL
  for (int turn = 0; turn < GATHER_TURNS; ++turn) {
    const int column = gathered_column(producer, turn);
    if (column >= WGMMA_N || subgroup_lane() % 8 != 0) continue;
    local Targets* pair = targets + column / 2;
    copy_word_async((local int*)&pair->rows + column % 2, ROW_TILE(schedule.sorted, from->at.x)->rows + column);
    copy_word_async((local float*)&pair->factors + column % 2, from->operand.factors + input_row_of(from->rows[turn]));
  }
}

#if INLINE_PTX
INLINE void produce(local Ring* ring, Schedule schedule, int producer, Operand operand, global const uchar* weights) {
  Place place = {0, 0};
  Segment segment;
  for (uint turn = 0; find_segment(schedule, turn * get_num_groups(0) + get_group_id(0), &segment); ++turn) {
    const Sources from = sources_of(schedule, segment.tile, producer, operand, weights);
    KEEP_LOOP
    for (uint chunk = segment.begin; chunk < segment.end; ++chunk, advance(&place)) {
      subgroup_barrier();
      mbarrier_wait(ring->empty + place.stage, place.phase ^ 1);
      if (chunk == segment.begin) load_targets(ring->targets[turn % TILES_IN_FLIGHT], schedule, producer, &from);
      load_chunk(ring, place.stage, producer, &from, chunk);
    }
  }
  close_copy_batch();
  WAIT_FOR_COPIES(0);
}
#endif

KERNEL expert_wgmma(global uint4* blocks, global float* factors, global float* totals,
                    global const SortedRows* restrict sorted, global const uchar* restrict weights,
                    global const float* restrict bias, global const float* restrict residual, global float* restrict y,
                    float weight_scale, global float* partials, global uint* counters, int splits) {
  local Ring shared __attribute__((aligned(1024)));
  local Ring* ring = &shared;
  const Operand operand = {blocks, factors, totals};
  const int row_tiles = sorted->tile_count;
  init_ring(ring);
  barrier(CLK_LOCAL_MEM_FENCE);
  // The compiler must see that a warp's lanes agree on it, or it runs the wgmmas one at a time.
  const Schedule schedule = {sorted, warp_largest_uint(row_tiles), SPLITS_K ? splits : 1};

#if INLINE_PTX
  const int producer = producer_index();
  if (producer >= 0) {
    produce(ring, schedule, producer, operand, weights);
    return;
  }
#endif

  Place place = {0, 0};
  Segment segment;
  for (uint turn = 0, index = get_group_id(0); find_segment(schedule, index, &segment);
       ++turn, index += get_num_groups(0)) {
    local Targets* targets = ring->targets[turn % TILES_IN_FLIGHT];
    const Sources from = sources_of(schedule, segment.tile, subgroup_index(), operand, weights);
    if (!INLINE_PTX && subgroup_index() < PRODUCERS) load_targets(targets, schedule, subgroup_index(), &from);
    float4 sums[SUM_VECTORS];
    multiply_segment(ring, &place, segment, &from, weight_scale, sums);
    const uint first = segment.tile * splits;
    const Meeting meeting = {partials, index, first, first + splits - 1, counters + segment.tile * SUBGROUPS};
    const Destination to = {bias + (size_t)ROW_TILE(sorted, from.at.x)->expert * N, residual, y, from.at, targets};
    finish_segment(segment, meeting, sums, to, weight_scale);
  }
}
