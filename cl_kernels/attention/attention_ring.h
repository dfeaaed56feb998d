// attention_wgmma's local memory, and the producer warps that fill it from the pages.
//
// A tile is WGMMA_N keys, from a multiple of PAGE_TOKENS on, and each of four producers loads a quarter of it. Keys and
// values have a ring of STAGES tiles each, as f16 in wgmma.h's blocks. A stage's `full` mbarrier counts the producers'
// loads, and `empty` the consumers.
#pragma once
#include "attention.h"
#include "bulk_copy.h"
#include "kv_halves.h"
#include "wgmma_local.h"

#define D HEAD_DIM
#define D_BLOCKS CEIL_DIV(D, 64)
#define TILE_KEYS WGMMA_N
#define QUARTER (TILE_KEYS / 4)
#define BLOCK_ROWS (16 * SUBGROUPS)

typedef struct {
  uint4 tiles[STAGES][D_BLOCKS * B_BLOCK_VECTORS];
} Tiles;

// What a tile's scores need to know of its rows' scales, for pairs of keys. Padding has a value_log of -infinity.
typedef struct {
  float2 key_scales[TILE_KEYS / 2], value_logs[TILE_KEYS / 2], value_inverses[TILE_KEYS / 2];
  // For each quarter: 0 if all its scales are 1 and it has no padding, which is the usual case in an f16 cache.
  uint4 matter;
} Scales;

enum { KEYS, VALUES };

typedef struct {
  uint4 queries[SUBGROUPS / 4][D_BLOCKS * A_BLOCK_VECTORS];
  Tiles rings[2];
  // They arrive with the keys but are needed for longer, so there are twice as many.
  Scales scales[2 * STAGES];
  Mbarrier full[2][STAGES], empty[2][STAGES];
} Ring;

// A work-group's keys: `count` tiles from `first` on, of which no row sees a key from `end` on.
typedef struct {
  int first, count, end;
} Span;

INLINE uint stage_of(uint tile) { return tile % STAGES; }
INLINE uint phase_of(uint tile) { return tile / STAGES % 2; }

// Each lane's copies, and one more for each warp's stores.
#define FULL_ARRIVALS(kind) (KV_BYTES == 1 ? 4 : (kind) == KEYS ? 128 + 4 : 128)

INLINE void init_ring(local Ring* ring) {
  const int i = get_local_id(0), kind = i % 2;
  if (i < 2 * STAGES) {
    mbarrier_init(ring->full[kind] + i / 2, FULL_ARRIVALS(kind));
    mbarrier_init(ring->empty[kind] + i / 2, SUBGROUPS);
  }
}

// Keys from the span's end on are filled with pieces of the last one, since the page may hold anything there.
INLINE int quarter_start(Span span, int tile, int producer) {
  return min(span.first + tile * TILE_KEYS + producer * QUARTER, span.end - 1);
}

typedef struct {
  KvRow rows[2];
  int last;
  // Of this lane's key.
  float key_scale, value_scale;
  bool is_padding;
} Quarter;

INLINE Quarter find_quarter(const Head* h, Span span, int start, int page) {
  Quarter q = {{kv_row(h->k, D, page, start, h->kv_head), kv_row(h->v, D, page, start, h->kv_head)},
               min(span.end - start, QUARTER) - 1};
  const int own = min(subgroup_lane(), q.last);
  q.key_scale = q.rows[KEYS].scale[own], q.value_scale = q.rows[VALUES].scale[own];
  q.is_padding = is_padding(h, start + own);
  return q;
}

INLINE void store_scales(local Scales* scales, const Quarter* q, int producer) {
  const int key = producer * QUARTER + subgroup_lane();
  if (subgroup_lane() < QUARTER) {
    const float logarithm = KV_BYTES == 2 ? exponent_of(q->value_scale) : native_log2(q->value_scale);
    ((local float*)scales->key_scales)[key] = q->key_scale;
    ((local float*)scales->value_logs)[key] = q->is_padding ? -INFINITY : logarithm;
    ((local float*)scales->value_inverses)[key] = q->is_padding ? 0.0f : native_recip(q->value_scale);
  }
  const uint matter = warp_largest_uint(q->key_scale != 1.0f || q->value_scale != 1.0f || q->is_padding);
  if (subgroup_lane() == 0) ((local uint*)&scales->matter)[producer] = matter;
}

#define ROW_PIECES (D / 8)
#define LANE_PIECES (QUARTER * ROW_PIECES / 32)

INLINE global const KvPiece* piece_source(const Quarter* q, int kind, uint piece) {
  return (global const KvPiece*)q->rows[kind].elements + min(piece, (q->last + 1u) * ROW_PIECES - 1);
}

INLINE local uint4* piece_place(local Ring* ring, int kind, int tile, int producer, uint piece) {
  const uint vector = piece % ROW_PIECES;
  return ring->rings[kind].tiles[stage_of(tile)] + producer * QUARTER * 8 + vector / 8 * B_BLOCK_VECTORS +
         swizzled(piece / ROW_PIECES, vector % 8);
}

INLINE void load_quarter(local Ring* ring, const Quarter* q, int kind, int tile, int producer) {
  local Mbarrier* full = ring->full[kind] + stage_of(tile);
  const uint lane = subgroup_lane();
#if KV_BYTES == 1
  KvPiece pieces[LANE_PIECES];
  UNROLL
  for (int i = 0; i < LANE_PIECES; ++i) pieces[i] = *piece_source(q, kind, 32 * i + lane);
#endif
#if INLINE_PTX
  mbarrier_wait(ring->empty[kind] + stage_of(tile), phase_of(tile) ^ 1);
#endif
#if KV_BYTES == 1
  UNROLL
  for (int i = 0; i < LANE_PIECES; ++i)
    *piece_place(ring, kind, tile, producer, 32 * i + lane) = piece_halves(pieces[i]);
  fence_before_wgmma();
#else
  UNROLL
  for (int i = 0; i < LANE_PIECES; ++i)
    copy_async(piece_place(ring, kind, tile, producer, 32 * i + lane), piece_source(q, kind, 32 * i + lane));
  mbarrier_arrive_after_copies(full);
#endif
  if (kind == KEYS) store_scales(ring->scales + (uint)tile % (2 * STAGES), q, producer);
#if INLINE_PTX
  subgroup_barrier();
  if (lane == 0 && FULL_ARRIVALS(kind) != 128) mbarrier_arrive(full);
#endif
}

#if INLINE_PTX

// A tile's scales are asked for one tile ahead, and its page two.
INLINE void produce(local Ring* ring, const Head* h, Span span, int producer) {
  if (span.count == 0) return;
  const int start = quarter_start(span, 0, producer);
  Quarter next = find_quarter(h, span, start, page_at(h->pages, start));
  int page = page_at(h->pages, quarter_start(span, 1, producer));
  KEEP_LOOP
  for (int tile = 0; tile < span.count; ++tile) {
    const Quarter q = next;
    load_quarter(ring, &q, KEYS, tile, producer);
    next = find_quarter(h, span, quarter_start(span, tile + 1, producer), page);
    page = page_at(h->pages, quarter_start(span, tile + 2, producer));
    load_quarter(ring, &q, VALUES, tile, producer);
  }
  close_copy_batch();
  WAIT_FOR_COPIES(0);
}

INLINE WgmmaBlocks acquire(local Ring* ring, const Head* h, Span span, int kind, int tile) {
  mbarrier_wait_unbounded(ring->full[kind] + stage_of(tile), phase_of(tile));
  return wgmma_blocks(ring->rings[kind].tiles[stage_of(tile)]);
}

INLINE void release(local Ring* ring, int kind, int tile) {
  if (subgroup_lane() == 0) mbarrier_arrive(ring->empty[kind] + stage_of(tile));
}

#else

// A CPU runs one warp at a time, so the consumers do the producers' work.
INLINE WgmmaBlocks acquire(local Ring* ring, const Head* h, Span span, int kind, int tile) {
  workers_barrier();
  if (subgroup_index() < 4) {
    const int start = quarter_start(span, tile, subgroup_index());
    const Quarter q = find_quarter(h, span, start, page_at(h->pages, start));
    load_quarter(ring, &q, kind, tile, subgroup_index());
  }
  workers_barrier();
  return wgmma_blocks(ring->rings[kind].tiles[stage_of(tile)]);
}

INLINE void release(local Ring* ring, int kind, int tile) {}

#endif
