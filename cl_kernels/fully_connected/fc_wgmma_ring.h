// fc_tiled_wgmma's ring of STAGES chunks in local memory, and the loads that fill it.
//
// A work-group's tile is WGMMA_N rows by 16 outputs for each consumer warp. A stage holds one chunk of it: the operand,
// the codes, and the scales and zero points. Its `full` mbarrier counts the producers' loads, and `empty` the
// consumers.
#pragma once
#include "fc_wgmma_operand.h"

#define COLUMN_TILES CEIL_DIV(TILE_COUNT, SUBGROUPS)
#define CODE_VECTORS (8 * W_BITS)
#define TABLE_VECTORS (uint)(SCALE_BYTES + ZERO_BYTES)

typedef struct {
  uint4 operand[STAGES][CHUNK_BLOCKS * OPERAND_BLOCK_VECTORS];
  uint4 codes[STAGES][SUBGROUPS][CHUNK_BLOCKS * CODE_VECTORS];
  // The scales of 16 outputs, then their zero points.
  uint4 tables[STAGES][SUBGROUPS][SPANS][TABLE_VECTORS];
#if SCALES_SUMS
  float2 totals[STAGES][SPANS][WGMMA_N / 2];
#endif
  Mbarrier full[STAGES], empty[STAGES];
} Ring;

typedef struct {
  uint stage, phase;
} Place;

INLINE void advance(Place* place) {
  if (++place->stage == STAGES) place->stage = 0, place->phase ^= 1;
}

#define SUM_VECTORS (WGMMA_N / 8)
#include "stream_k.h"

INLINE uint2 locate(uint tile, int rows) { return locate_tile(tile, CEIL_DIV((uint)rows, WGMMA_N), COLUMN_TILES); }

// Outputs past the end repeat the last 16.
INLINE size_t weight_tile(uint2 at, uint consumer) { return min(at.y * SUBGROUPS + consumer, TILE_COUNT - 1u); }

INLINE void load_operand(local Ring* ring, uint stage, Operand operand, uint2 at, uint chunk) {
  if (subgroup_lane() != 0) return;
  local Mbarrier* full = ring->full + stage;
  const size_t index = (size_t)at.x * CHUNKS + chunk;
  const uint bytes = sizeof(ring->operand[0]), total_bytes = SCALES_SUMS ? 4 * SPANS * WGMMA_N : 0;
  mbarrier_arrive_expect_tx(full, bytes + total_bytes);
  copy_bulk_cached(ring->operand[stage], operand.blocks + index * (bytes / 16), bytes, full);
#if SCALES_SUMS
  copy_bulk_cached(ring->totals[stage], operand.totals + index * (total_bytes / 4), total_bytes, full);
#endif
}

INLINE void load_tables(local Ring* ring, uint stage, global const uchar* weights, uint2 at, uint chunk) {
  KEEP_LOOP
  for (uint i = subgroup_lane(); i < SUBGROUPS * SPANS * TABLE_VECTORS; i += 32) {
    const uint vector = i % TABLE_VECTORS, span = i / TABLE_VECTORS;
    const size_t entry = weight_tile(at, span / SPANS) * W_GROUPS + group_of((chunk * SPANS + span % SPANS) * SPAN);
    const size_t from =
        vector < SCALE_BYTES ? W_SCALES_AT / 16 + entry * SCALE_BYTES + vector : W_ZEROS_AT / 16 + entry;
    copy_async_with_line((local uint4*)ring->tables[stage] + i, (global const uint4*)weights + from);
  }
  mbarrier_arrive_after_copies(ring->full + stage);
}

// Those of the even or of the odd consumers. Where K ends within a chunk, stale codes meet zeros in the operand.
INLINE void load_codes(local Ring* ring, uint stage, global const uchar* weights, uint2 at, uint chunk, uint parity,
                       bool read_once) {
  local Mbarrier* full = ring->full + stage;
  const uint blocks =
      BLOCKS % CHUNK_BLOCKS == 0 ? CHUNK_BLOCKS : min((uint)CHUNK_BLOCKS, BLOCKS - chunk * CHUNK_BLOCKS);
  const uint bytes = blocks * 16 * CODE_VECTORS, consumer = 2 * subgroup_lane() + parity;
  if (subgroup_lane() == 0) mbarrier_arrive_expect_tx(full, SUBGROUPS / 2 * bytes);
  if (consumer >= SUBGROUPS) return;
  global const uchar* from = weights + (weight_tile(at, consumer) * BLOCKS + chunk * CHUNK_BLOCKS) * 16 * CODE_VECTORS;
  if (read_once) {
    copy_bulk(ring->codes[stage][consumer], from, bytes, full);
  } else {
    copy_bulk_cached(ring->codes[stage][consumer], from, bytes, full);
  }
}

// The producers' four warps load the operand, the tables, and half of the codes each.
#define LOADS_OPERAND 0
#define LOADS_TABLES 1
#define FULL_ARRIVALS (1 + 32 + 2)

INLINE void load_chunk(local Ring* ring, uint stage, int producer, Operand operand, global const uchar* weights,
                       int rows, uint2 at, uint chunk) {
  if (producer == LOADS_OPERAND) {
    load_operand(ring, stage, operand, at, chunk);
  } else if (producer == LOADS_TABLES) {
    load_tables(ring, stage, weights, at, chunk);
  } else {
    load_codes(ring, stage, weights, at, chunk, producer % 2, rows <= WGMMA_N);
  }
}

#define CHUNK_WORDS (CHUNK_BLOCKS * BLOCK_WORDS)

INLINE void read_codes(local const Ring* ring, uint stage, uint* words) {
  UNROLL
  for (int i = 0; i < CHUNK_WORDS; i += 4) {
    const uint4 v = ring->codes[stage][subgroup_index()][8 * i + subgroup_lane()];
    words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
  }
}

INLINE GroupBits read_group_bits(local const Ring* ring, uint stage, int span) {
  local const uint4* table = ring->tables[stage][subgroup_index()][span];
  const int g = subgroup_lane() / 4;
  GroupBits bits = {SCALE_BYTES == 4 ? ((local const uint2*)table)[g] : (uint2)(((local const uint*)table)[g], 0),
                    (uint2)0};
  if (ZERO_BYTES > 0) bits.zeros.x = ((local const ushort*)(table + SCALE_BYTES))[g];
  return bits;
}

INLINE void release(local Ring* ring, uint stage) {
#if INLINE_PTX
  if (subgroup_lane() == 0) mbarrier_arrive(ring->empty + stage);
#endif
}

INLINE void release_previous(local Ring* ring, uint stage) { release(ring, (stage == 0 ? STAGES : stage) - 1); }
