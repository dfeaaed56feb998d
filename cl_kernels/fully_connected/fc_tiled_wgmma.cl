// Fully connected for many rows on Hopper's tensor cores, from the same 4- or 8-bit weights as the GEMV (mma layout).
//
// A work-group stays on its compute unit and takes the tiles that stream_k.h gives it. Its last four warps are
// producers, which keep a ring in local memory full (fc_wgmma_ring.h), and the others multiply (fc_wgmma_consumer.h).
//
// A launch before this one makes the B operand (fc_wgmma_operand.h). With PREPARES the consumers do, while the first
// weights are on their way, which saves that launch.
#include "fc_wgmma_consumer.h"

INLINE Sources sources_of(Operand operand, global const uchar* weights, uint tile, int rows) {
  const Sources from = {operand, weights, locate_tile(tile, CEIL_DIV((uint)rows, WGMMA_N), COLUMN_TILES), 0,
                        rows <= WGMMA_N};
  return from;
}

#if INLINE_PTX
// So many chunks of weights are asked for while the consumers make the operand. Their loads would queue behind more.
#define HEAD_START 2

INLINE void produce(local Ring* ring, StreamK plan, int producer, Operand operand, global const uchar* weights,
                    int rows, global RowCounters* counters) {
  const bool awaits = PREPARES && producer == LOADS_OPERAND && subgroup_lane() == 0;
  if (awaits) await_rows(counters, rows);
  Share share = own_share(plan);
  Place place = {0, 0};
  uint loaded = 0;
  for (Segment segment; take_segment(plan, &share, &segment);) {
    const Sources from = sources_of(operand, weights, segment.tile, rows);
    KEEP_LOOP
    for (uint chunk = segment.begin; chunk < segment.end; ++chunk, advance(&place)) {
      subgroup_barrier();
      if (PREPARES && loaded++ == HEAD_START && producer != LOADS_OPERAND) mbarrier_wait(ring->full, 0);
      mbarrier_wait(ring->empty + place.stage, place.phase ^ 1);
      load_chunk(ring, place.stage, producer, &from, chunk);
    }
  }
  if (awaits) raise_counter(&counters->prepared, rows);
  close_copy_batch();
  WAIT_FOR_COPIES(0);
}
#endif

KERNEL fc_tiled_wgmma(global const float* restrict x, global const float* restrict gamma, global uint4* blocks,
                      global float* factors, global float* totals, global const uchar* restrict weights,
                      global const float* restrict bias, global const float* restrict residual,
                      global float* restrict y, int rows, float weight_scale, STREAM_K_ARGUMENTS) {
  local struct {
    Ring ring;
    float2 reduction[SUBGROUPS];
    uint ticket;
  } shared __attribute__((aligned(1024)));
  local Ring* ring = &shared.ring;
  const Operand operand = {blocks, factors, totals};
  const StreamK plan = {tiles, shared_tiles, sharers};
  global RowCounters* row_counters = (global RowCounters*)counters;
  if (PREPARES && get_local_id(0) == 0) shared.ticket = raise_counter(&row_counters->tickets, rows);
  init_ring(ring);
  barrier(CLK_LOCAL_MEM_FENCE);

#if INLINE_PTX
  const int producer = producer_index();
  if (producer >= 0) {
    produce(ring, plan, producer, operand, weights, rows, row_counters);
    return;
  }
#endif
  if (PREPARES) prepare_rows(x, gamma, operand, rows, row_counters, &shared.ticket, shared.reduction);
#if !INLINE_PTX
  if (PREPARES && get_local_id(0) == 0) await_rows(row_counters, rows), raise_counter(&row_counters->prepared, rows);
#endif

  Share share = own_share(plan);
  Place place = {0, 0};
  for (Segment segment; take_segment(plan, &share, &segment);) {
    const Sources from = sources_of(operand, weights, segment.tile, rows);
    float4 sums[SUM_VECTORS];
    multiply_segment(ring, &place, segment, &from, weight_scale, sums);
    Meeting meeting = {0};
    if (!is_whole(segment)) meeting = meeting_of(plan, segment.tile, partials, (global uint*)(row_counters + 1));
    const Destination to = {bias, residual, y, from.at, factors, rows};
    finish_segment(segment, meeting, sums, to, weight_scale);
  }
}
