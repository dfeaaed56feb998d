// Fully connected for many rows on tensor cores, from the same 4- or 8-bit weights as the GEMV.
//
// A work-group takes 8 * OCTETS rows, whose operand (from fc_tiled_mma_operand) passes through STAGES blocks of local
// memory. Each warp takes TILES tiles of its own, which go from global memory straight to registers and are
// dequantized to f16 there, once for all those rows. `weight_scale` is a power of two that keeps the largest weight in
// f16's range. Where the tiles are too few to fill the device they are split along K, and a work-group takes one
// segment (stream_k.h).
//
// Constants: TILES, OCTETS, STAGES, SPAN (16 to 64 columns that share a scale).
#include "fc_mma.h"

#define CHUNKS BLOCKS
#define SUM_VECTORS (TILES * OCTETS)
#include "stream_k.h"

#define SPANS (64 / SPAN)
#define STAGE_VECTORS (OCTETS * 64)

typedef struct {
  uint words[TILES][BLOCK_WORDS];
  GroupBits groups[SPANS][TILES];
} Block;

INLINE void load_weights(Block* loaded, Cursor cursor, int block) {
  UNROLL
  for (int i = 0; i < TILES; i += TILES_TOGETHER) load_block(cursor, i, block, loaded->words + i);
  UNROLL
  for (int i = 0; i < SPANS * TILES; ++i) {
    loaded->groups[i / TILES][i % TILES] = load_group_bits(cursor, i % TILES, 64 * block + i / TILES * SPAN);
  }
}

INLINE void fetch_operand(local uint4* stage, global const uint4* operand, int block, int end) {
  UNROLL
  for (int turn = 0; turn < CEIL_DIV(STAGE_VECTORS, GROUP_SIZE); ++turn) {
    const int i = turn * GROUP_SIZE + get_local_id(0);
    if (block < end && (STAGE_VECTORS % GROUP_SIZE == 0 || i < STAGE_VECTORS)) {
      copy_async(stage + i, operand + (i / 64 * BLOCKS + block) * 64 + i % 64);
    }
  }
  close_copy_batch();
}

KERNEL fc_tiled_mma(global const uint4* restrict operand, global const float* restrict factors,
                    global const uchar* restrict weights, global const float* restrict bias,
                    global const float* restrict residual, global const int* restrict experts, global float* restrict y,
                    int rows, float weight_scale, STREAM_K_ARGUMENTS) {
  local uint4 stages[STAGES][STAGE_VECTORS];
  const int lane = subgroup_lane();
  const StreamK plan = {tiles, shared_tiles, sharers};
  Share share = own_share(plan);
  Segment segment;
  take_segment(plan, &share, &segment);
  const int begin = segment.begin, end = segment.end;
  const uint2 at = locate_tile(segment.tile, CEIL_DIV(rows, 8 * OCTETS), CEIL_DIV(TILE_COUNT, SUBGROUPS * TILES));
  const int first_row = at.x * 8 * OCTETS, taker = at.y * SUBGROUPS + subgroup_index();
  if (IS_IDLE(first_row)) return;
  const int first_tile = FIRST_TILE(taker);
  const Cursor cursor = cursor_at(weights, FIRST_WEIGHT_ROW(first_row) + 16 * first_tile);
  operand += (size_t)first_row / 8 * BLOCKS * 64;

  float4 sums[SUM_VECTORS];
  UNROLL
  for (int i = 0; i < SUM_VECTORS; ++i) sums[i] = 0.0f;
  UNROLL
  for (int i = 0; i < STAGES - 1; ++i) fetch_operand(stages[(begin + i) % STAGES], operand, begin + i, end);
  Block next;
  load_weights(&next, cursor, begin);

  KEEP_LOOP
  for (int block = begin; block < end; ++block) {
    const Block current = next;
    load_weights(&next, cursor, min(block + 1, end - 1));
    WAIT_FOR_COPIES(STAGES - 2);
    barrier(CLK_LOCAL_MEM_FENCE);
    fetch_operand(stages[(block + STAGES - 1) % STAGES], operand, block + STAGES - 1, end);
    local const uint4* stage = stages[block % STAGES] + lane;

    UNROLL
    for (int step = 0; step < 4; step += 2) {
      uint4 a[2][TILES];
      UNROLL
      for (int i = 0; i < 2 * TILES; ++i) {
        const int s = step + i / TILES, tile = i % TILES;
        a[i / TILES][tile] =
            dequantize(current.words[tile], s, dequantizer_of(current.groups[s * 16 / SPAN][tile], weight_scale));
      }
      UNROLL
      for (int octet = 0; octet < OCTETS; ++octet) {
        const uint4 b = stage[octet * 64 + step * 16];
        UNROLL
        for (int tile = 0; tile < TILES; ++tile)
          sums[tile * OCTETS + octet] = mma(a[0][tile], b.lo, sums[tile * OCTETS + octet]);
        UNROLL
        for (int tile = 0; tile < TILES; ++tile)
          sums[tile * OCTETS + octet] = mma(a[1][tile], b.hi, sums[tile * OCTETS + octet]);
      }
    }
  }

  if (!is_whole(segment)) {
    if (!hand_over(plan, segment.tile, sums, partials, counters)) return;
    add_partials(plan, segment.tile, sums, partials);
  }

  const float unscale = 1.0f / weight_scale;
  UNROLL
  for (int octet = 0; octet < OCTETS; ++octet) {
    const int row = first_row + 8 * octet + lane % 4 * 2;
    const float2 factor = *(global const float2*)(factors + row);
    UNROLL
    for (int tile = 0; tile < TILES; ++tile) {
      const int n = first_tile + tile >= taker * TILES ? first_output(first_tile + tile, lane / 4) : N;
      FINISH_PAIR(row, n, sums[tile * OCTETS + octet].xz * unscale * factor.x);
      FINISH_PAIR(row + 1, n, sums[tile * OCTETS + octet].yw * unscale * factor.y);
    }
  }
}
