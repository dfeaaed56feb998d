// FlashAttention for prompts on Hopper's tensor cores, over pages of f16 or u8.
//
// A work-group takes a block of 128 rows of one KV head. Its last four warps are producers, which keep tiles of keys
// and values coming (attention_ring.h). The two warpgroups of consumers have 64 rows each. They take turns at the
// tensor cores (ping-pong): while one multiplies, the other computes its softmax (attention_softmax.h).
//
// Where the blocks would leave compute units idle, as when a few tokens follow a long context, several work-groups
// share a block's keys (split-K), and the last to finish adds their sums in the keys' order.
//
// Constants: those of attention.h, with HEAD_DIM = VALUE_DIM a multiple of 32; WORKERS (the consumers' lanes), WGMMA_N
// (the keys of a tile), TRANSPOSED_N (the outputs of one instruction), STAGES.
#include "arrivals.h"
#include "attention_softmax.h"

#define OUTPUT_SUMS (32 * D_BLOCKS)
#define KEY_STEPS (TILE_KEYS / 16)

// A work-group is split `index` of the `count` that share a block, whose numbers start at `first`.
typedef struct {
  int first, index, count;
} Sharers;

// Finds the block and the keys of this work-group. False if it has none.
INLINE bool find_work(Head* h, global const int* step, Span* span, Sharers* sharers) {
  const int number = get_group_id(0) + get_num_groups(0) * get_group_id(1);
  const int blocks = block_count(h, step, BLOCK_ROWS), most = max(1, h->geometry.slots / max(blocks, 1));
  sharers->index = number % most, sharers->first = number - sharers->index;
  h->kv_head = number / most % KV_HEADS;
  // The last rows see the most keys, so they start first.
  const int block = blocks - 1 - number / most / KV_HEADS;
  if (block < 0) return false;
  *h = head_of_block(*h, step, block, BLOCK_ROWS);
  if (h->first_row > last_row_of(h)) return false;

  const int first = first_key(h, h->first_row) / PAGE_TOKENS * PAGE_TOKENS;
  span->end = end_key(h, min(h->first_row + BLOCK_ROWS - 1, last_row_of(h)));
  const int tiles = CEIL_DIV(max(span->end - first, 0), TILE_KEYS);
  // Adding a split's sums takes half as long as a tile, and handing them over as long as two.
  int wanted = 1;
  while (tiles > 4 && wanted < most && (wanted + 1) * (wanted + 1) <= 2 * tiles) ++wanted;
  const int share = max(1, CEIL_DIV(tiles, wanted));
  sharers->count = max(1, CEIL_DIV(tiles, share));
  span->first = first + sharers->index * share * TILE_KEYS;
  span->count = min(share, tiles - sharers->index * share);
  return sharers->index < sharers->count;
}

// So many rows' loads are in flight together.
#define ROWS_AT_ONCE (D <= 128 ? 8 : 4)

// Leaves the warp's rows in local memory as f16, with the softmax's factors in them.
INLINE Softmax stage_queries(local Ring* ring, const Head* h) {
  const int warp = subgroup_index(), g = subgroup_lane() / 4;
  const int first_row = h->first_row + 16 * warp, last_row = last_row_of(h);
  Softmax softmax = {{min(first_row + g, last_row), min(first_row + g + 8, last_row)},
                     {0.0f, 0.0f},
                     {-INFINITY, -INFINITY},
                     {0.0f, 0.0f},
                     first_key(h, min(first_row + 15, last_row)),
                     end_key(h, min(first_row, last_row))};
  KEEP_LOOP
  for (int first = 0; first < 16; first += ROWS_AT_ONCE) {
    float rows[ROWS_AT_ONCE][LANE_ELEMENTS];
    UNROLL
    for (int r = 0; r < ROWS_AT_ONCE; ++r) load_query(h, min(first_row + first + r, last_row), rows[r]);
    UNROLL
    for (int r = 0; r < ROWS_AT_ONCE; ++r) {
      float largest = 0.0f;
      FOR_LANE_ELEMENTS(i, d, D) largest = fmax(largest, fabs(rows[r][i] *= h->geometry.scale * M_LOG2E_F));
      const int exponent = exponent_of(warp_largest(largest));
      FOR_LANE_ELEMENTS(i, d, D) {
        local uint4* vector =
            ring->queries[warp / 4] + d / 64 * A_BLOCK_VECTORS + swizzled(warp % 4 * 16 + first + r, d / 8 % 8);
        ((local ushort*)vector)[d % 8] = pack_half2(rows[r][i] * power_of_two(-exponent), 0.0f);
      }
      if (first + r == g) softmax.query_scales[0] = power_of_two(exponent);
      if (first + r == g + 8) softmax.query_scales[1] = power_of_two(exponent);
    }
  }
  fence_before_wgmma();
  workers_barrier();
  return softmax;
}

// Named barriers 2 and 3 let the first and the second warpgroup start its instructions.
INLINE void await_turn(void) {
#if INLINE_PTX
  asm volatile("bar.sync %0, %1;" ::"r"(2 + subgroup_index() / 4), "n"(WORKERS) : "memory");
#endif
}

INLINE void pass_turn(void) {
#if INLINE_PTX
  asm volatile("bar.arrive %0, %1;" ::"r"(3 - subgroup_index() / 4), "n"(WORKERS) : "memory");
#endif
}

INLINE void start_scores(float* scores, WgmmaBlocks queries, WgmmaBlocks keys) {
  wgmma_fence();
  UNROLL
  for (int step = 0; step < D / 16; ++step) wgmma_local(scores, queries, keys, step, step > 0);
  wgmma_commit();
}

INLINE void start_sums(float* sums, const uint4* weights, WgmmaBlocks values) {
  wgmma_fence();
  UNROLL
  for (int block = 0; block < D_BLOCKS; block += TRANSPOSED_N / 64) {
    UNROLL
    for (int step = 0; step < KEY_STEPS; ++step)
      wgmma_transposed(sums + 32 * block, weights[step], values, block, step);
  }
  wgmma_commit();
}

INLINE void pin_outputs(float* sums) {
  UNROLL
  for (int i = 0; i < OUTPUT_SUMS; i += TRANSPOSED_N / 2) pin_transposed_sums(sums + i);
}

INLINE void narrow_weights(uint4* weights, const float* w) {
  UNROLL
  for (int step = 0; step < KEY_STEPS; ++step, w += 8) {
    weights[step] = pin_fragment(
        (uint4)(pack_half2(w[0], w[1]), pack_half2(w[2], w[3]), pack_half2(w[4], w[5]), pack_half2(w[6], w[7])));
  }
}

INLINE void rescale(float* sums, float2 factors) {
  UNROLL
  for (int i = 0; i < OUTPUT_SUMS; ++i) sums[i] *= side_of(i) ? factors.y : factors.x;
}

// A tile's scores are computed together with the sums of the tile before, and weighed while those still run.
INLINE void walk_tiles(local Ring* ring, const Head* h, Span span, Softmax* softmax, float* sums) {
  const WgmmaBlocks queries = wgmma_blocks(ring->queries[subgroup_index() / 4]);
  float scores[WGMMA_SUMS];
  uint4 weights[KEY_STEPS];
  const WgmmaBlocks first_keys = acquire(ring, h, span, KEYS, 0);
  fence_before_wgmma();
  start_scores(scores, queries, first_keys);
  WGMMA_WAIT(0);
  pin_sums(scores);
  release(ring, KEYS, 0);
  weigh(scores, softmax, h, ring->scales, span.first);
  narrow_weights(weights, scores);
  pin_outputs(sums);
  if (subgroup_index() >= 4) pass_turn();
  KEEP_LOOP
  for (int tile = 1; tile < span.count; ++tile) {
    const WgmmaBlocks keys = acquire(ring, h, span, KEYS, tile), values = acquire(ring, h, span, VALUES, tile - 1);
    fence_before_wgmma();
    await_turn();
    start_scores(scores, queries, keys);
    start_sums(sums, weights, values);
    pass_turn();
    WGMMA_WAIT(1);
    pin_sums(scores);
    release(ring, KEYS, tile);
    const float2 factors =
        weigh(scores, softmax, h, ring->scales + (uint)tile % (2 * STAGES), span.first + tile * TILE_KEYS);
    pin_sums(scores);
    WGMMA_WAIT(0);
    pin_outputs(sums);
    release(ring, VALUES, tile - 1);
    narrow_weights(weights, scores);
    if (warp_largest_uint(factors.x != 1.0f || factors.y != 1.0f)) rescale(sums, factors);
    pin_outputs(sums);
  }
  // The second warpgroup has passed one turn more than the first has taken.
  if (subgroup_index() < 4) await_turn();
  const WgmmaBlocks last_values = acquire(ring, h, span, VALUES, span.count - 1);
  fence_before_wgmma();
  start_sums(sums, weights, last_values);
  WGMMA_WAIT(0);
  pin_outputs(sums);
}

// A lane leaves its sums in vectors of 4, and then its bases and totals.
#define PARTIAL_VECTORS (D / 8 + 1)

INLINE global float* partial_of(global float* partials, int number) {
  return partials + (size_t)(number * SUBGROUPS + subgroup_index()) * (128 * PARTIAL_VECTORS) + 4 * subgroup_lane();
}

// True in the last of the sharers' warps with these rows, which then has the sums and totals of all.
INLINE bool merge_sharers(Sharers sharers, Softmax* softmax, float* sums, global float* partials,
                          global uint* counters) {
  global uint* own = (global uint*)partial_of(partials, sharers.first + sharers.index);
  UNROLL
  for (int i = 0; i < D / 8; ++i)
    publish4(own + 128 * i, as_uint4((float4)(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3])));
  publish4(own + 16 * D,
           as_uint4((float4)(softmax->bases[0], softmax->bases[1], softmax->totals[0], softmax->totals[1])));
  const uint others = sharers.count - 1;
  uint is_last = 0;
  subgroup_barrier();
  if (subgroup_lane() == 0)
    is_last = count_arrival(counters + sharers.first * SUBGROUPS + subgroup_index(), others) == others;
  subgroup_barrier();
  if (!warp_largest_uint(is_last)) return false;

  float2 base = -INFINITY, total = 0.0f;
  UNROLL
  for (int i = 0; i < D / 2; ++i) sums[i] = 0.0f;
  KEEP_LOOP
  for (int split = 0; split < sharers.count; ++split) {
    global float* other = partial_of(partials, sharers.first + split);
    const float4 statistics = observe_float4(other + 16 * D);
    const float2 higher = fmax(base, statistics.lo), common = (float2)(finite_base(higher.x), finite_base(higher.y));
    const float2 kept = (float2)(power(base.x - common.x), power(base.y - common.y));
    const float2 added = (float2)(power(statistics.x - common.x), power(statistics.y - common.y));
    base = higher, total = total * kept + statistics.hi * added;
    UNROLL
    for (int i = 0; i < D / 2; i += 4) {
      const float4 sum = (float4)(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]) * kept.xxyy +
                         observe_float4(other + 32 * i) * added.xxyy;
      sums[i] = sum.x, sums[i + 1] = sum.y, sums[i + 2] = sum.z, sums[i + 3] = sum.w;
    }
  }
  softmax->totals[0] = total.x, softmax->totals[1] = total.y;
  softmax->bases[0] = base.x, softmax->bases[1] = base.y;
  return true;
}

INLINE void store_rows(const Head* h, const Softmax* softmax, const float* sums) {
  UNROLL
  for (int side = 0; side < 2; ++side) {
    float total = softmax->totals[side];
    total += subgroup_xor(total, 1);
    total += subgroup_xor(total, 2);
    const int row = h->first_row + 16 * subgroup_index() + 8 * side + subgroup_lane() / 4;
    if (row > last_row_of(h)) continue;
    global float2* to = (global float2*)output_of(h, row) + subgroup_lane() % 4;
    total = final_total(h, row, softmax->bases[side] * M_LN2_F, total);
    const float factor = total == 0.0f ? 0.0f : 1.0f / total;
    UNROLL
    for (int i = 0; i < D / 8; ++i) {
      const float2 gates = gates2(h, row, 8 * i + subgroup_lane() % 4 * 2);
      to[4 * i] = (float2)(sums[4 * i + 2 * side], sums[4 * i + 2 * side + 1]) * factor * gates;
    }
  }
}

KERNEL attention_wgmma(ATTENTION_ARGUMENTS) {
  local Ring ring __attribute__((aligned(1024)));
  Head h = ARGUMENTS_AS_HEAD;
  Span span;
  Sharers sharers;
  if (!find_work(&h, step, &span, &sharers)) return;
  init_ring(&ring);
  barrier(CLK_LOCAL_MEM_FENCE);

#if INLINE_PTX
  // The shuffle shows the compiler that a warp's lanes agree.
  const int producer = (int)subgroup_get(subgroup_index(), 0) - SUBGROUPS;
  if (producer >= 0) {
    SHRINK_REGISTERS(KV_BYTES == 1 ? 88 : 56);
    produce(&ring, &h, span, producer);
    return;
  }
  GROW_REGISTERS(KV_BYTES == 1 ? 208 : 224);
#endif

  Softmax softmax = stage_queries(&ring, &h);
  float sums[OUTPUT_SUMS];
  UNROLL
  for (int i = 0; i < OUTPUT_SUMS; ++i) sums[i] = 0.0f;
  if (span.count > 0) walk_tiles(&ring, &h, span, &softmax, sums);
  if (h.first_row + 16 * subgroup_index() > last_row_of(&h)) return;
  if (sharers.count == 1 || merge_sharers(sharers, &softmax, sums, partials, counters)) store_rows(&h, &softmax, sums);
}
