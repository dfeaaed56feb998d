// The ring of STAGES chunks in local memory behind the wgmma products, and the loads that fill it.
//
// A work-group's tile is WGMMA_N rows by 16 outputs for each consumer warp. A stage holds one chunk of it: the operand,
// the codes, and the scales and zero points. Its `full` mbarrier counts the producers' loads, and `empty` the
// consumers. The operand is what fc_wgmma_operand.h has prepared. It comes by a bulk copy, or with SORTED_TILE_ROWS
// is gathered row by row.
#pragma once
#include "fc_wgmma_operand.h"

#define SUM_VECTORS (WGMMA_N / 8)
#include "stream_k.h"

#define COLUMN_TILES CEIL_DIV(TILE_COUNT, SUBGROUPS)
#define CODE_VECTORS (8 * W_BITS)
#define TABLE_VECTORS (uint)(SCALE_BYTES + ZERO_BYTES)
// The producers can have begun STAGES tiles while the consumers finish an earlier one.
#define TILES_IN_FLIGHT (STAGES + 1)

// Where two neighbouring rows of a tile go in y, or -1, and what their sums must be multiplied by.
typedef struct {
  int2 rows;
  float2 factors;
} Targets;

typedef struct {
  uint4 operand[STAGES][CHUNK_BLOCKS * OPERAND_BLOCK_VECTORS];
  uint4 codes[STAGES][SUBGROUPS][CHUNK_BLOCKS * CODE_VECTORS];
  // The scales of 16 outputs, then their zero points.
  uint4 tables[STAGES][SUBGROUPS][SPANS][TABLE_VECTORS];
#if SCALES_SUMS
  float2 totals[STAGES][SPANS][WGMMA_N / 2];
#endif
#if GATHERS
  Targets targets[TILES_IN_FLIGHT][WGMMA_N / 2];
#endif
  Mbarrier full[STAGES], empty[STAGES];
} Ring;

typedef struct {
  uint stage, phase;
} Place;

INLINE void advance(Place* place) {
  if (++place->stage == STAGES) place->stage = 0, place->phase ^= 1;
}

// The producers' four warps load the operand, the tables, and half of the codes each. They all share a gather.
#define PRODUCERS 4
#define LOADS_OPERAND 0
#define LOADS_TABLES 1
#define FULL_ARRIVALS (2 + (GATHERS ? 32 * PRODUCERS : 32 + 1))

// All warps call it, and then meet at a barrier.
INLINE void init_ring(local Ring* ring) {
  if (subgroup_lane() != 0) return;
  for (int i = SUBGROUPS - 1 - subgroup_index(); i >= 0 && i < STAGES; i += SUBGROUPS) {
    mbarrier_init(ring->full + i, FULL_ARRIVALS);
    mbarrier_init(ring->empty + i, SUBGROUPS);
  }
}

// Which producer this warp is, or less than 0. The shuffle shows the compiler that a warp's lanes agree.
INLINE int producer_index(void) { return (int)subgroup_get(subgroup_index(), 0) - SUBGROUPS; }

// Eight lanes gather a row.
#define GATHER_TURNS CEIL_DIV(WGMMA_N, 4 * PRODUCERS)

INLINE int gathered_column(int producer, int turn) { return 4 * (PRODUCERS * turn + producer) + subgroup_lane() / 8; }

// What a producer must know of a tile.
typedef struct {
  Operand operand;
  global const uchar* weights;
  // Its place among the tiles of rows (x) and of outputs (y), and where its matrix starts, in tiles of 16 outputs.
  uint2 at;
  uint matrix;
  // No other tile has these weights.
  bool read_once;
  // The output rows of this lane's columns in a gather.
  int rows[GATHER_TURNS];
} Sources;

// Outputs past the end repeat the last 16.
INLINE size_t weight_tile(const Sources* from, uint consumer) {
  return from->matrix + min(from->at.y * SUBGROUPS + consumer, TILE_COUNT - 1u);
}

#if GATHERS

INLINE void copy_word_async(local void* to, global const void* from) {
#if INLINE_PTX
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::LOCAL_ADDRESS(to), "l"(from) : "memory");
#else
  *(local uint*)to = *(global const uint*)from;
#endif
}

// The columns of padding keep what they held, and nobody stores their sums.
INLINE void load_operand(local Ring* ring, uint stage, int producer, const Sources* from, uint chunk) {
  const int vector = subgroup_lane() % 8;
  UNROLL
  for (int turn = 0; turn < GATHER_TURNS; ++turn) {
    if (from->rows[turn] == NO_ROW) continue;
    const int column = gathered_column(producer, turn);
    const size_t index = (size_t)input_row_of(from->rows[turn]) * CHUNKS + chunk;
    UNROLL
    for (int block = 0; block < CHUNK_BLOCKS; ++block) {
      copy_async(ring->operand[stage] + block * OPERAND_BLOCK_VECTORS + swizzled(column, vector),
                 from->operand.blocks + (index * CHUNK_BLOCKS + block) * 8 + vector);
    }
#if SCALES_SUMS
    if (vector < SPANS)
      copy_word_async((local float*)ring->totals[stage][vector] + column,
                      from->operand.totals + index * SPANS + vector);
#endif
  }
}

#else

INLINE void load_operand(local Ring* ring, uint stage, int producer, const Sources* from, uint chunk) {
  if (producer != LOADS_OPERAND || subgroup_lane() != 0) return;
  local Mbarrier* full = ring->full + stage;
  const size_t index = (size_t)from->at.x * CHUNKS + chunk;
  const uint bytes = sizeof(ring->operand[0]), total_bytes = SCALES_SUMS ? 4 * SPANS * WGMMA_N : 0;
  mbarrier_arrive_expect_tx(full, bytes + total_bytes);
  copy_bulk_cached(ring->operand[stage], from->operand.blocks + index * (bytes / 16), bytes, full);
#if SCALES_SUMS
  copy_bulk_cached(ring->totals[stage], from->operand.totals + index * (total_bytes / 4), total_bytes, full);
#endif
}

#endif

INLINE void load_tables(local Ring* ring, uint stage, const Sources* from, uint chunk) {
  KEEP_LOOP
  for (uint i = subgroup_lane(); i < SUBGROUPS * SPANS * TABLE_VECTORS; i += 32) {
    const uint vector = i % TABLE_VECTORS, span = i / TABLE_VECTORS;
    const size_t entry = weight_tile(from, span / SPANS) * W_GROUPS + group_of((chunk * SPANS + span % SPANS) * SPAN);
    const size_t at = vector < SCALE_BYTES ? W_SCALES_AT / 16 + entry * SCALE_BYTES + vector : W_ZEROS_AT / 16 + entry;
    copy_async_with_line((local uint4*)ring->tables[stage] + i, (global const uint4*)from->weights + at);
  }
}

// Those of the even or of the odd consumers. Where K ends within a chunk, stale codes meet zeros in the operand.
INLINE void load_codes(local Ring* ring, uint stage, const Sources* from, uint chunk, uint parity) {
  local Mbarrier* full = ring->full + stage;
  const uint blocks =
      BLOCKS % CHUNK_BLOCKS == 0 ? CHUNK_BLOCKS : min((uint)CHUNK_BLOCKS, BLOCKS - chunk * CHUNK_BLOCKS);
  const uint bytes = blocks * 16 * CODE_VECTORS, consumer = 2 * subgroup_lane() + parity;
  if (subgroup_lane() == 0) mbarrier_arrive_expect_tx(full, SUBGROUPS / 2 * bytes);
  if (consumer >= SUBGROUPS) return;
  global const uchar* codes =
      from->weights + (weight_tile(from, consumer) * BLOCKS + chunk * CHUNK_BLOCKS) * 16 * CODE_VECTORS;
  if (from->read_once) {
    copy_bulk(ring->codes[stage][consumer], codes, bytes, full);
  } else {
    copy_bulk_cached(ring->codes[stage][consumer], codes, bytes, full);
  }
}

INLINE void load_chunk(local Ring* ring, uint stage, int producer, const Sources* from, uint chunk) {
  if (producer == LOADS_TABLES) {
    load_tables(ring, stage, from, chunk);
  } else if (producer != LOADS_OPERAND) {
    load_codes(ring, stage, from, chunk, producer % 2);
  }
  if (GATHERS) subgroup_barrier();
  load_operand(ring, stage, producer, from, chunk);
  if (GATHERS || producer == LOADS_TABLES) mbarrier_arrive_after_copies(ring->full + stage);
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
