// Fully connected for many rows on tensor cores, from the same 4- or 8-bit weights as the GEMV.
//
// A work-group takes 8 * OCTETS rows, whose operand (from fc_tiled_mma_operand) passes through STAGES blocks of local
// memory. Each warp takes TILES tiles of its own, which go from global memory straight to registers and are
// decompressed to f16 there, once for all those rows. `weight_scale` is a power of two that keeps the largest weight in
// f16's range. Constants: TILES, OCTETS, STAGES, SPAN (16 to 64 columns that share a scale).
#include "fc_mma.h"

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

INLINE void fetch_operand(local uint4* stage, global const uint4* operand, int block) {
  UNROLL
  for (int turn = 0; turn < CEIL_DIV(STAGE_VECTORS, GROUP_SIZE); ++turn) {
    const int i = turn * GROUP_SIZE + get_local_id(0);
    if (block < BLOCKS && (STAGE_VECTORS % GROUP_SIZE == 0 || i < STAGE_VECTORS)) {
      copy_async(stage + i, operand + (i / 64 * BLOCKS + block) * 64 + i % 64);
    }
  }
  close_copy_batch();
}

INLINE uint both_halves(float value) { return pack_half2(value, value); }

// Under these high bits a code reads as the f16 1024 + code, from which the zero point is subtracted exactly.
INLINE uint4 decompress(const uint* words, int step, GroupBits bits, float weight_scale) {
  const uint4 a = unpack_step(words, step, 0x64006400u);
  const float2 scale = scales_of(bits) * weight_scale, zero = zeros_of(bits);
  const float2 even = -1024.0f - zero, odd = -1024.0f / ODD_FACTOR - zero;
  const uint one = both_halves(1.0f), shrink = both_halves(1.0f / ODD_FACTOR);
  return (uint4)(half2_multiply(half2_fma(a.x, one, both_halves(even.x)), both_halves(scale.x)),
                 half2_multiply(half2_fma(a.y, one, both_halves(even.y)), both_halves(scale.y)),
                 half2_multiply(half2_fma(a.z, shrink, both_halves(odd.x)), both_halves(scale.x)),
                 half2_multiply(half2_fma(a.w, shrink, both_halves(odd.y)), both_halves(scale.y)));
}

KERNEL fc_tiled_mma(global const uint4* restrict operand, global const float* restrict factors,
                    global const uchar* restrict weights, global const float* restrict bias,
                    global const float* restrict residual, global float* restrict y, int rows, float weight_scale) {
  local uint4 stages[STAGES][STAGE_VECTORS];
  const int lane = subgroup_lane();
  const int first_row = get_group_id(0) * 8 * OCTETS, taker = get_group_id(1) * SUBGROUPS + subgroup_index();
  const int first_tile = FIRST_TILE(taker);
  const Cursor cursor = cursor_at(weights, 16 * first_tile);
  operand += (size_t)get_group_id(0) * OCTETS * BLOCKS * 64;

  float4 sums[TILES][OCTETS];
  UNROLL
  for (int i = 0; i < TILES * OCTETS; ++i) sums[i / OCTETS][i % OCTETS] = 0.0f;
  UNROLL
  for (int block = 0; block < STAGES - 1; ++block) fetch_operand(stages[block], operand, block);
  Block next;
  load_weights(&next, cursor, 0);

  KEEP_LOOP
  for (int block = 0; block < BLOCKS; ++block) {
    const Block current = next;
    load_weights(&next, cursor, min(block + 1, BLOCKS - 1));
    WAIT_FOR_COPIES(STAGES - 2);
    barrier(CLK_LOCAL_MEM_FENCE);
    fetch_operand(stages[(block + STAGES - 1) % STAGES], operand, block + STAGES - 1);
    local const uint4* stage = stages[block % STAGES] + lane;

    UNROLL
    for (int step = 0; step < 4; step += 2) {
      uint4 a[2][TILES];
      UNROLL
      for (int i = 0; i < 2 * TILES; ++i) {
        const int s = step + i / TILES, tile = i % TILES;
        a[i / TILES][tile] = decompress(current.words[tile], s, current.groups[s * 16 / SPAN][tile], weight_scale);
      }
      UNROLL
      for (int octet = 0; octet < OCTETS; ++octet) {
        const uint4 b = stage[octet * 64 + step * 16];
        UNROLL
        for (int tile = 0; tile < TILES; ++tile) sums[tile][octet] = mma(a[0][tile], b.lo, sums[tile][octet]);
        UNROLL
        for (int tile = 0; tile < TILES; ++tile) sums[tile][octet] = mma(a[1][tile], b.hi, sums[tile][octet]);
      }
    }
  }

  const float unscale = 1.0f / weight_scale;
  UNROLL
  for (int octet = 0; octet < OCTETS; ++octet) {
    const int row = first_row + 8 * octet + lane % 4 * 2;
    const float2 factor = *(global const float2*)(factors + row);
    UNROLL
    for (int tile = 0; tile < TILES; ++tile) {
      const int n = first_tile + tile >= taker * TILES ? first_output(first_tile + tile, lane / 4) : N;
      FINISH_PAIR(row, n, sums[tile][octet].xz * unscale * factor.x);
      FINISH_PAIR(row + 1, n, sums[tile][octet].yw * unscale * factor.y);
    }
  }
}
