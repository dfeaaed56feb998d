// Fully connected for many rows on Hopper's tensor cores, from the same 4- or 8-bit weights as the GEMV (mma layout).
//
// It computes the transposed product: the weights are wgmma's A operand, unpacked in registers, and WGMMA_N rows of
// activations (fc_wgmma_operand.h) are B. A work-group stays on its compute unit and takes the tiles that stream_k.h
// gives it. Its last four warps are producers, which keep a ring in local memory full (fc_wgmma_ring.h). Each of the
// others, the consumers, multiplies 16 outputs by all the tile's rows.
//
// The weights are dequantized to f16, times the power of two `weight_scale` that keeps the largest in range. With few
// rows that costs more than the product, so with SCALES_SUMS the codes are multiplied as they are, like the GEMV's, and
// scale and zero point are applied to each span's sums. With PREPARES the consumers first make the B operand, while the
// first weights are on their way, which saves a launch.
//
// Constants: WORKERS (the consumers' lanes), WGMMA_N, STAGES, CHUNK_BLOCKS (blocks of 64 columns in a chunk), SPAN
// (columns that share a scale), SCALES_SUMS, PREPARES.
#include "fc_wgmma_ring.h"

#if SCALES_SUMS

#define SPAN_STEPS (SPAN / 16)

INLINE void multiply_chunk(local Ring* ring, uint stage, bool is_first, float weight_scale, float* sums) {
  const WgmmaBlocks blocks = wgmma_blocks(ring->operand[stage]);
  uint words[CHUNK_WORDS];
  read_codes(ring, stage, words);
  UNROLL
  for (int span = 0; span < SPANS; ++span) {
    uint4 a[SPAN_STEPS];
    float products[WGMMA_SUMS];
    UNROLL
    for (int i = 0; i < SPAN_STEPS; ++i) a[i] = pin_fragment(unpack_step(words, span * SPAN_STEPS + i, 0));
    wgmma_fence();
    UNROLL
    for (int i = 0; i < SPAN_STEPS; ++i) wgmma(products, a[i], blocks, span * SPAN_STEPS + i, i > 0);
    wgmma_commit();
    const GroupBits bits = read_group_bits(ring, stage, span);
    const float2 scale = scales_of(bits) * (SCALE_BYTES == 2 ? 1.0f : weight_scale), zero = zeros_of(bits);
    float2 totals[WGMMA_N / 8];
    UNROLL
    for (int i = 0; i < WGMMA_N / 8; ++i) totals[i] = ring->totals[stage][span][4 * i + subgroup_lane() % 4];
    WGMMA_WAIT(0);
    pin_sums(products);
    UNROLL
    for (int i = 0; i < WGMMA_SUMS; ++i) {
      const float total = i % 2 ? totals[i / 4].y : totals[i / 4].x;
      sums[i] += (products[i] - (i & 2 ? zero.y : zero.x) * total) * (i & 2 ? scale.y : scale.x);
    }
  }
  subgroup_barrier();
  release(ring, stage);
}

INLINE void end_segment(local Ring* ring, uint next_stage, float* sums) {}

INLINE float sum_factor(float weight_scale) { return 1.0f / CODE_UNIT / (SCALE_BYTES == 2 ? 1.0f : weight_scale); }

#else

#define BATCH (WGMMA_N > 64 || CHUNK_BLOCKS == 1 ? 2 : 4)

// A batch of steps is dequantized while the one before it runs. The last is left running, so it is the next chunk that
// releases this stage.
INLINE void multiply_chunk(local Ring* ring, uint stage, bool is_first, float weight_scale, float* sums) {
  const WgmmaBlocks blocks = wgmma_blocks(ring->operand[stage]);
  uint words[CHUNK_WORDS];
  read_codes(ring, stage, words);
  Dequantizer by;
  UNROLL
  for (int first = 0; first < 4 * CHUNK_BLOCKS; first += BATCH) {
    uint4 a[BATCH];
    UNROLL
    for (int step = first; step < first + BATCH; ++step) {
      if (16 * step % SPAN == 0) by = dequantizer_of(read_group_bits(ring, stage, 16 * step / SPAN), weight_scale);
      a[step - first] = pin_fragment(dequantize(words, step, by));
    }
    wgmma_fence();
    UNROLL
    for (int i = 0; i < BATCH; ++i) wgmma(sums, a[i], blocks, first + i, true);
    wgmma_commit();
    WGMMA_WAIT(1);
    if (first == 0 && !is_first) release_previous(ring, stage);
  }
}

INLINE void end_segment(local Ring* ring, uint next_stage, float* sums) {
  WGMMA_WAIT(0);
  pin_sums(sums);
  release_previous(ring, next_stage);
}

INLINE float sum_factor(float weight_scale) { return 1.0f / weight_scale; }

#endif

// The addends of this many of a lane's rows are loaded before the first of them is stored.
#define ROWS_AT_ONCE (WGMMA_N % 32 == 0 ? 8 : WGMMA_N % 16 == 0 ? 4 : 2)

INLINE void finish_tile(StreamK plan, Segment segment, float4* sums, global float* partials,
                        global const float* factors, global const float* restrict bias,
                        global const float* restrict residual, global float* restrict y, int rows, float sum_factor) {
  const uint2 at = locate(segment.tile, rows);
  const int first_row = at.x * WGMMA_N + subgroup_lane() % 4 * 2;
  const int n = first_output(at.y * SUBGROUPS + subgroup_index(), subgroup_lane() / 4);
  UNROLL
  for (int first = 0; first < WGMMA_N / 4; first += ROWS_AT_ONCE) {
    float2 factor[ROWS_AT_ONCE / 2], outputs[ROWS_AT_ONCE];
    Addends addends[ROWS_AT_ONCE];
    UNROLL
    for (int i = 0; i < ROWS_AT_ONCE; ++i) {
      const int row = first_row + (first + i) / 2 * 8 + i % 2;
      if (i % 2 == 0) factor[i / 2] = *(global const float2*)(factors + row);
      addends[i] = load_addends(bias, residual, min(row, rows - 1), min(n, (N - 1) / 2 * 2));
    }
    if (first == 0 && !is_whole(segment)) add_partials(plan, segment.tile, sums, partials);
    UNROLL
    for (int i = 0; i < ROWS_AT_ONCE; ++i) {
      const float4 octet = sums[(first + i) / 2] * sum_factor * factor[i / 2].xyxy;
      outputs[i] = outputs_of(i % 2 ? octet.yw : octet.xz, addends[i]);
    }
    // Or else the compiler moves each load behind its store's guard, and they wait for each other.
    UNROLL
    for (int i = 0; i < ROWS_AT_ONCE; ++i) pin_pair(outputs[i]);
    UNROLL
    for (int i = 0; i < ROWS_AT_ONCE; ++i) {
      const int row = first_row + (first + i) / 2 * 8 + i % 2;
      if (row < rows && n < N) store_outputs(y, row, n, outputs[i]);
    }
  }
}

#if INLINE_PTX
// With PREPARES, so many chunks of weights are asked for before the operand is there. It would queue behind more.
#define HEAD_START 2

INLINE void produce(local Ring* ring, StreamK plan, int producer, Operand operand, global const uchar* weights,
                    int rows, global RowCounters* counters) {
  const bool awaits = PREPARES && producer == LOADS_OPERAND && subgroup_lane() == 0;
  if (awaits) await_rows(counters, rows);
  Share share = own_share(plan);
  Place place = {0, 0};
  uint loaded = 0;
  for (Segment segment; take_segment(plan, &share, &segment);) {
    const uint2 at = locate(segment.tile, rows);
    KEEP_LOOP
    for (uint chunk = segment.begin; chunk < segment.end; ++chunk, advance(&place)) {
      subgroup_barrier();
      if (PREPARES && loaded++ == HEAD_START && producer != LOADS_OPERAND) mbarrier_wait(ring->full, 0);
      mbarrier_wait(ring->empty + place.stage, place.phase ^ 1);
      load_chunk(ring, place.stage, producer, operand, weights, rows, at, chunk);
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
  if (subgroup_lane() == 0) {
    if (PREPARES && subgroup_index() == 0) shared.ticket = raise_counter(&row_counters->tickets, rows);
    for (int i = SUBGROUPS - 1 - subgroup_index(); i >= 0 && i < STAGES; i += SUBGROUPS) {
      mbarrier_init(ring->full + i, FULL_ARRIVALS);
      mbarrier_init(ring->empty + i, SUBGROUPS);
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);

#if INLINE_PTX
  // The shuffle shows the compiler that a warp's lanes agree.
  const int producer = (int)subgroup_get(subgroup_index(), 0) - SUBGROUPS;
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
    float sums[WGMMA_SUMS];
    UNROLL
    for (int i = 0; i < WGMMA_SUMS; ++i) sums[i] = 0.0f;
    pin_sums(sums);
    uint chunk = segment.begin;
    KEEP_LOOP
    do {
#if INLINE_PTX
      mbarrier_wait_unbounded(ring->full + place.stage, place.phase);
#else
      // A CPU runs one warp at a time, so the consumers do the producers' work.
      workers_barrier();
      if (subgroup_index() < 4)
        load_chunk(ring, place.stage, subgroup_index(), operand, weights, rows, locate(segment.tile, rows), chunk);
      workers_barrier();
#endif
      multiply_chunk(ring, place.stage, chunk == segment.begin, weight_scale, sums);
      advance(&place);
    } while (++chunk < segment.end);
    end_segment(ring, place.stage, sums);
    float4 octets[SUM_VECTORS];
    UNROLL
    for (int i = 0; i < SUM_VECTORS; ++i)
      octets[i] = (float4)(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
    if (is_whole(segment) || hand_over(plan, segment.tile, octets, partials, (global uint*)(row_counters + 1)))
      finish_tile(plan, segment, octets, partials, factors, bias, residual, y, rows, sum_factor(weight_scale));
  }
}
