// attention_wgmma's online softmax, on a warp's 16 rows of a tile's scores as wgmma.h lays them out.
//
// It works in powers of two: a key's weight is 2^(score - base). The weights also carry the values' scales, so the base
// counts those in. A base moves only when a weight would outgrow f16, so the sums are seldom rescaled.
#pragma once
#include "attention_ring.h"

#define LARGEST_WEIGHT_EXPONENT 14

// This lane's two rows.
typedef struct {
  int rows[2];
  // Powers of two, so that a score times one is exact.
  float query_scales[2];
  // A total is this lane's part of the sum of the weights.
  float bases[2], totals[2];
  // All the warp's rows see the keys from seen_first up to seen_end.
  int seen_first, seen_end;
} Softmax;

INLINE float power(float exponent) {
#if INLINE_PTX
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
#else
  return exp2(exponent);
#endif
}

#ifdef SOFT_CAP
// CAPPED for a score in powers of two, in a few instructions. Its error, 1e-7 of the cap, is far below f16's.
UNROLLED_OFTEN float capped_power(float score) {
  return SOFT_CAP * M_LOG2E_F * (1.0f - 2.0f * native_recip(power(score * (2.0f / SOFT_CAP)) + 1.0f));
}
#endif

INLINE float finite_base(float base) { return base == -INFINITY ? 0.0f : base; }

// Score i is of this row, and of a key in this pair.
INLINE int side_of(int i) { return i / 2 % 2; }
INLINE int pair_of(int i) { return i / 4 * 4 + subgroup_lane() % 4; }
INLINE float entry_of(local const float2* pairs, int i) {
  const float2 pair = pairs[pair_of(i)];
  return i % 2 ? pair.y : pair.x;
}

INLINE void apply_scales(float* scores, const float factors[2], local const Scales* scales) {
  UNROLL
  for (int i = 0; i < WGMMA_SUMS; ++i) {
    const float logarithm = entry_of(scales->value_logs, i);
#ifdef SOFT_CAP
    scores[i] = capped_power(scores[i] * factors[side_of(i)] * entry_of(scales->key_scales, i)) + logarithm;
#else
    scores[i] = fma(scores[i] * factors[side_of(i)], entry_of(scales->key_scales, i), logarithm);
#endif
#ifdef PADDING
    if (logarithm == -INFINITY) scores[i] = -INFINITY;
#endif
  }
}

INLINE void apply_mask(float* scores, const Head* h, const Softmax* softmax, int tile_start) {
  const int start = tile_start + 2 * pair_of(0), upper = softmax->rows[0], lower = softmax->rows[1];
#ifdef MASK_TYPE
  UNROLL
  for (int i = 0; i < WGMMA_SUMS; ++i) {
    // Exporters hide keys with the lowest float, and a row that has only such keys weighs them all alike.
    const float addend = masked(h, side_of(i) ? lower : upper, start + i / 4 * 8 + i % 2, 0.0f);
    scores[i] = addend == -INFINITY ? addend : scores[i] + (addend < -0x1p127f ? -0x1p127f : addend) * M_LOG2E_F;
  }
#else
  // Unpinned, the compiler keeps each score's key in a register of its own.
  const int4 limits = as_int4(pin_fragment(
      as_uint4((int4)(first_key(h, upper), first_key(h, lower), end_key(h, upper), end_key(h, lower)) - start)));
  UNROLL
  for (int i = 0; i < WGMMA_SUMS; ++i) {
    const int key = i / 4 * 8 + i % 2;
    scores[i] = key < (side_of(i) ? limits.w : limits.z) ? scores[i] : -INFINITY;
#ifdef WINDOW
    scores[i] = key >= (side_of(i) ? limits.y : limits.x) ? scores[i] : -INFINITY;
#endif
  }
#endif
}

// Turns the scores into weights. Gives what the sums of the earlier tiles are to be multiplied by.
INLINE float2 weigh(float* scores, Softmax* softmax, const Head* h, local const Scales* scales, int tile_start) {
  const uint4 matter = scales->matter;
#if defined(MASK_TYPE) || defined(SOFT_CAP)
  const bool scaled = true;
#else
  const bool scaled = KV_BYTES == 1 || (matter.x | matter.y | matter.z | matter.w);
#endif
#ifdef MASK_TYPE
  const bool hides = true;
#else
  const bool hides = tile_start < softmax->seen_first || tile_start + TILE_KEYS > softmax->seen_end;
#endif
  float factors[2] = {softmax->query_scales[0], softmax->query_scales[1]};
  if (scaled) {
    apply_scales(scores, factors, scales);
    factors[0] = factors[1] = 1.0f;
  }
  if (hides) apply_mask(scores, h, softmax, tile_start);

  float tops[4] = {scores[0], scores[1], scores[2], scores[3]}, rescales[2], bases[2];
  UNROLL
  for (int i = 4; i < WGMMA_SUMS; ++i) tops[i % 4] = fmax(tops[i % 4], scores[i]);
  UNROLL
  for (int side = 0; side < 2; ++side) {
    float top = fmax(tops[2 * side], tops[2 * side + 1]) * factors[side];
    top = fmax(top, subgroup_xor(top, 1));
    top = fmax(top, subgroup_xor(top, 2));
    const float before = softmax->bases[side];
    const bool moves = top - before > LARGEST_WEIGHT_EXPONENT;
    softmax->bases[side] = moves ? top - WEIGHT_EXPONENT : before;
    rescales[side] = moves ? power(before - softmax->bases[side]) : 1.0f;
    bases[side] = finite_base(softmax->bases[side]);
  }

  float totals[4] = {0.0f, 0.0f, 0.0f, 0.0f};
  UNROLL
  for (int i = 0; i < WGMMA_SUMS; ++i) scores[i] = power(fma(scores[i], factors[side_of(i)], -bases[side_of(i)]));
  if (scaled) {
    UNROLL
    for (int i = 0; i < WGMMA_SUMS; ++i) totals[i % 4] += scores[i] * entry_of(scales->value_inverses, i);
  } else {
    UNROLL
    for (int i = 0; i < WGMMA_SUMS; ++i) totals[i % 4] += scores[i];
  }
  UNROLL
  for (int side = 0; side < 2; ++side)
    softmax->totals[side] = softmax->totals[side] * rescales[side] + (totals[2 * side] + totals[2 * side + 1]);
  return (float2)(rescales[0], rescales[1]);
}
