// What the consumer warps of a wgmma product do: multiply the chunks in the ring, and finish a tile.
//
// They compute the transposed product: the weights are wgmma's A operand, unpacked in registers, and WGMMA_N rows of
// activations are B. Each warp multiplies 16 outputs by all the tile's rows.
//
// The weights are dequantized to f16, times the power of two `weight_scale` that keeps the largest in range. With few
// rows that costs more than the product, so with SCALES_SUMS the codes are multiplied as they are, like the GEMV's, and
// scale and zero point are applied to each span's sums.
//
// Constants: WORKERS (the consumers' lanes), WGMMA_N, STAGES, CHUNK_BLOCKS (blocks of 64 columns in a chunk), SPAN
// (columns that share a scale), SCALES_SUMS.
#pragma once
#include "fc_wgmma_ring.h"

#if SCALES_SUMS

#define SPAN_STEPS (SPAN / 16)

INLINE float scale_factor(float weight_scale) { return SCALE_BYTES == 2 ? 1.0f : weight_scale; }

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
    const float2 scale = scales_of(bits) * scale_factor(weight_scale), zero = zeros_of(bits);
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

INLINE float sum_factor(float weight_scale) { return 1.0f / CODE_UNIT / scale_factor(weight_scale); }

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

// Leaves the lane's sums in `octets`. Only without producers is `from` used.
INLINE void multiply_segment(local Ring* ring, Place* place, Segment segment, const Sources* from, float weight_scale,
                             float4* octets) {
  float sums[WGMMA_SUMS];
  UNROLL
  for (int i = 0; i < WGMMA_SUMS; ++i) sums[i] = 0.0f;
  pin_sums(sums);
  uint chunk = segment.begin;
  KEEP_LOOP
  do {
#if INLINE_PTX
    mbarrier_wait_unbounded(ring->full + place->stage, place->phase);
#else
    // A CPU runs one warp at a time, so the consumers do the producers' work.
    workers_barrier();
    if (subgroup_index() < PRODUCERS) load_chunk(ring, place->stage, subgroup_index(), from, chunk);
    workers_barrier();
#endif
    if (GATHERS) fence_before_wgmma_reads();
    multiply_chunk(ring, place->stage, chunk == segment.begin, weight_scale, sums);
    advance(place);
  } while (++chunk < segment.end);
  end_segment(ring, place->stage, sums);
  UNROLL
  for (int i = 0; i < SUM_VECTORS; ++i)
    octets[i] = (float4)(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
}

// Where a tile's results go.
typedef struct {
  global const float *bias, *residual;
  global float* y;
  uint2 at;
#if GATHERS
  local const Targets* targets;
#else
  global const float* factors;
  int rows;
#endif
} Destination;

// Those of this lane's rows in an octet.
INLINE Targets targets_of(Destination to, int octet) {
  const int pair = 4 * octet + subgroup_lane() % 4;
#if GATHERS
  return to.targets[pair];
#else
  const int row = to.at.x * WGMMA_N + 2 * pair;
  const Targets targets = {(int2)(row < to.rows ? row : -1, row + 1 < to.rows ? row + 1 : -1),
                           *(global const float2*)(to.factors + row)};
  return targets;
#endif
}

// The addends of this many of a lane's rows are loaded before the first of them is stored.
#define ROWS_AT_ONCE (WGMMA_N % 32 == 0 ? 8 : WGMMA_N % 16 == 0 ? 4 : 2)

// `meeting` is used only for a segment that is not whole.
INLINE void finish_segment(Segment segment, Meeting meeting, float4* sums, Destination to, float weight_scale) {
  if (!is_whole(segment) && !leave_segment(meeting, sums)) return;
  const int n = first_output(to.at.y * SUBGROUPS + subgroup_index(), subgroup_lane() / 4);
  const float unscale = sum_factor(weight_scale);
  UNROLL
  for (int first = 0; first < WGMMA_N / 4; first += ROWS_AT_ONCE) {
    float2 factors[ROWS_AT_ONCE / 2], outputs[ROWS_AT_ONCE];
    int rows[ROWS_AT_ONCE];
    Addends addends[ROWS_AT_ONCE];
    UNROLL
    for (int i = 0; i < ROWS_AT_ONCE; i += 2) {
      const Targets targets = targets_of(to, (first + i) / 2);
      factors[i / 2] = targets.factors, rows[i] = targets.rows.x, rows[i + 1] = targets.rows.y;
    }
    UNROLL
    for (int i = 0; i < ROWS_AT_ONCE; ++i)
      addends[i] = load_addends(to.bias, to.residual, max(rows[i], 0), min(n, (N - 1) / 2 * 2));
    if (first == 0 && !is_whole(segment)) add_segments(meeting, sums);
    UNROLL
    for (int i = 0; i < ROWS_AT_ONCE; ++i) {
      const int octet = (first + i) / 2;
      const float factor = i % 2 ? factors[i / 2].y : factors[i / 2].x;
      outputs[i] = outputs_of((i % 2 ? sums[octet].yw : sums[octet].xz) * unscale * factor, addends[i]);
    }
    // Or else the compiler moves each load behind its store's guard, and they wait for each other.
    UNROLL
    for (int i = 0; i < ROWS_AT_ONCE; ++i) pin_pair(outputs[i]);
    UNROLL
    for (int i = 0; i < ROWS_AT_ONCE; ++i) {
      if (rows[i] >= 0 && n < N) store_outputs(to.y, rows[i], n, outputs[i]);
    }
  }
}
