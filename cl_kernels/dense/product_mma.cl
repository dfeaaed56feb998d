// A batch of f16 matrix products on tensor cores, for fully connected, convolution and matmul.
//
// The left operand is a narrow tensor (narrow.h) for each product. The right one is f16 in strips of STRIP columns,
// [product][strip][term][STRIP], as the osv layouts are. A work-group takes a tile of COLUMNS columns by 16 rows for
// each warp, or with SPLIT_K one segment of it (stream_k.h). Both operands pass through STAGES chunks of local memory
// (product_loads.h). On its way into registers, each piece of a row is brought to the scale of the row's largest.
//
// Constants: COLUMNS, STAGES, STRIP, SPLIT_K, WGMMA_N (COLUMNS, if it multiplies by wgmma and not by mma.sync),
// WHOLE_CHUNKS (the terms are a multiple of 64), WINDOWED with those of window.h, and those of product_epilogue.h.
#include "product_epilogue.h"
#include "product_loads.h"

#if defined(WGMMA_N) && INLINE_PTX
#include "wgmma.h"

// B has its columns together, which the instruction calls transposed. The descriptor's fields are the address, and the
// distances between 64 columns and between 8 terms, all in units of 16 bytes; and the swizzle.
INLINE void multiply_block(float* sums, uint4 a, uint address) {
  const ulong descriptor = address | 512ul << 16 | 64ul << 32 | 1ul << 62;
  asm volatile(SM_90A(WGMMA_TEXT "1, 1, 1, 1;")
               : SUMS(sums)
               : [n] "n"(WGMMA_N), [x] "r"(a.x), [y] "r"(a.y), [z] "r"(a.z), [w] "r"(a.w), [b] "l"(descriptor));
}

typedef WgmmaBlocks Right;

// The fence shows this lane's copies to wgmma.
INLINE Right prepare_multiplying(uint4* a, local const Stage* stage) {
  const Right right = wgmma_blocks(stage->right[0]);
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  UNROLL
  for (int step = 0; step < 4; ++step) a[step] = pin_fragment(a[step]);
  return right;
}

INLINE void multiply(float* sums, uint4 a, Right right, int step) {
  if (step == 0) wgmma_fence();
  multiply_block(sums, a, right + 128 * step);
  if (step == 3) wgmma_commit();
}

INLINE void end_multiplying(float* sums) {
  WGMMA_WAIT(0);
  pin_sums(sums);
}

#else

INLINE void multiply_octet(float* sums, uint4 a, uint2 b) {
  const float4 c = mma(a, b, (float4)(sums[0], sums[1], sums[2], sums[3]));
  sums[0] = c.x, sums[1] = c.y, sums[2] = c.z, sums[3] = c.w;
}

typedef local const Stage* Right;

INLINE Right prepare_multiplying(uint4* a, local const Stage* stage) { return stage; }

INLINE void multiply(float* sums, uint4 a, Right stage, int step) {
  const int lane = subgroup_lane();
  UNROLL
  for (int octet = 0; octet < OCTETS; octet += 2) {
    const uint4 b =
        read_transposed_fragments(stage->right[octet / 8], swizzle(16 * step + lane % 16, octet % 8 + lane / 16));
    multiply_octet(sums + 4 * octet, a, b.lo);
    multiply_octet(sums + 4 * octet + 4, a, b.hi);
  }
}

INLINE void end_multiplying(float* sums) {}

#endif

// A row's largest piece is multiplied by this, which fills f16's range.
#define HEADROOM 16.0f

// For the two rows of this lane's fragments.
INLINE float2 largest_scales(const Left* left, uint begin, uint end) {
  float largest = scale_for(0.0f);
  KEEP_LOOP
  for (uint first = begin; first < end; first += 16) {
    UNROLL
    for (uint i = 0; i < 16; i += 2) {
      const uint chunk = min(first + i + subgroup_lane() / 16, end - 1);
      const float scale = *piece_scale(left, chunk);
      largest = fmax(largest, source_row(left, chunk) < 0 ? 0.0f : scale);
    }
  }
  largest = fmax(largest, subgroup_xor(largest, 16));
  return (float2)(subgroup_shuffle(largest, subgroup_lane() / 4), subgroup_shuffle(largest, subgroup_lane() / 4 + 8));
}

// The limit keeps another row's scale from making the padding NaN.
INLINE uint piece_factor(float scale, float row_scale) {
  const float factor = fmin(scale * inverse(row_scale), HEADROOM);
  return pack_half2(factor, factor);
}

// A warp's part of a chunk as it is stored, and what its upper and lower rows are to be multiplied by.
typedef struct {
  uint4 steps[4];
  uint upper, lower;
} Pieces;

INLINE Pieces read_left(local const Stage* stage, local const float* scales, float2 row_scales) {
  const uint lane = subgroup_lane();
  Pieces pieces;
  pieces.upper = piece_factor(scales[lane / 4], row_scales.x);
  pieces.lower = piece_factor(scales[lane / 4 + 8], row_scales.y);
  UNROLL
  for (int step = 0; step < 4; ++step)
    pieces.steps[step] = read_fragments(stage->left[subgroup_index()], swizzle(lane % 16, 2 * step + lane / 16));
  return pieces;
}

INLINE void rescale(uint4* a, const Pieces* pieces) {
  UNROLL
  for (int step = 0; step < 4; ++step) {
    const uint4 v = pieces->steps[step];
    a[step] = (uint4)(half2_multiply(v.x, pieces->upper), half2_multiply(v.y, pieces->lower),
                      half2_multiply(v.z, pieces->upper), half2_multiply(v.w, pieces->lower));
  }
}

#define FETCH(stage, chunk)                                                                         \
  fetch_left((chunk) < end, stages + (stage), scales[stage][subgroup_index()], &left, tile, chunk); \
  fetch_right((chunk) < end, stages + (stage), right, sizes, tile, chunk);                          \
  close_copy_batch()

KERNEL product_mma(global const uint4* restrict narrow_x, global const uint4* restrict right,
                   global const float* restrict right_scales, global const float* restrict bias,
                   global const float* restrict residual, global float* restrict y, global uint4* restrict narrow_y,
                   Sizes sizes, Extent extent, STREAM_K_ARGUMENTS) {
  local Stage stages[STAGES] __attribute__((aligned(1024)));
  local float scales[STAGES][SUBGROUPS][16];
  const StreamK plan = {tiles, shared_tiles, sharers};
  Segment segment = {get_group_id(0), 0, CHUNKS};
  if (SPLIT_K) {
    Share share = own_share(plan);
    take_segment(plan, &share, &segment);
  }
  const uint chunks = CEIL_DIV(sizes.terms, 64) * TAPS;
  const uint begin = segment.begin * chunks / CHUNKS, end = segment.end * chunks / CHUNKS;
  const Tile tile = tile_at(segment.tile, sizes);
  const Left left = locate_left(narrow_x, sizes, extent, tile);
  right += (size_t)tile.product * sizes.strips * sizes.strip_terms * STRIP_VECTORS;

  UNROLL
  for (int i = 0; i < STAGES - 1; ++i) {
    FETCH(i, begin + i);
  }
  // It gains nothing where the sums take long, or the residual is read in whole lines.
  if (HAS_RESIDUAL && CHANNELS_FIRST && !SPLIT_K && chunks <= 4) prefetch_residual(residual, sizes, tile);
  const float2 row_scales = largest_scales(&left, begin, end) / HEADROOM;

  float sums[4 * OCTETS];
  UNROLL
  for (int i = 0; i < 4 * OCTETS; ++i) sums[i] = 0.0f;
  end_multiplying(sums);
  uint stage = 0, free_stage = STAGES - 1;
  WAIT_FOR_COPIES(STAGES - 2);
  subgroup_barrier();
  Pieces next = read_left(stages, scales[0][subgroup_index()], row_scales);
  KEEP_LOOP
  for (uint chunk = begin; chunk < end; ++chunk) {
    uint4 a[4];
    rescale(a, &next);
    const Right operand = prepare_multiplying(a, stages + stage);
    barrier(CLK_LOCAL_MEM_FENCE);
    multiply(sums, a[0], operand, 0);
    multiply(sums, a[1], operand, 1);
    FETCH(free_stage, chunk + STAGES - 1);
    multiply(sums, a[2], operand, 2);
    multiply(sums, a[3], operand, 3);
    free_stage = stage;
    stage = stage == STAGES - 1 ? 0 : stage + 1;
    // A warp has copied its own rows, so it can read the next ones while the tensor cores work.
    WAIT_FOR_COPIES(STAGES - 2);
    subgroup_barrier();
    next = read_left(stages + stage, scales[stage][subgroup_index()], row_scales);
    end_multiplying(sums);
  }

  float4 octets[OCTETS];
  UNROLL
  for (int i = 0; i < OCTETS; ++i)
    octets[i] = (float4)(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]) * row_scales.xxyy;
  if (tile.row >= sizes.rows) return;
  if (SPLIT_K && !is_whole(segment)) {
    if (!hand_over(plan, segment.tile, octets, partials, counters)) return;
    add_partials(plan, segment.tile, octets, partials);
  }

  const Outputs outputs = {right_scales, bias, residual, y, narrow_y};
  UNROLL
  for (int n = 0; n < COLUMNS; n += 64) {
    // No other warp reads or writes this one's part of the left operand.
    if (tile.column + n < sizes.columns)
      finish_piece(octets + n / 8, outputs, sizes, tile, tile.column + n, stages[0].left[subgroup_index()]);
  }
}
