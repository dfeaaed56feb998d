// Fully connected on a CPU's wide vectors, for any number of rows. It reads an osv layout, in f32.
//
// A work-item is a whole work-group. It walks K for one tile of W_TILE outputs and ROWS rows, whose sums stay in
// registers. Constants: ROWS, SPAN, VECTOR, PREFETCH (bytes ahead).
#include "fc_osv.h"

#define PARTS (W_TILE / VECTOR)

INLINE floatv decode_vector(intv codes) {
#ifdef W_CODE_VALUES
  const float16 table = vload16(0, code_values);
  return shuffle(table, as_uintv(codes));
#elif defined(W_E4M3)
  const intv rest = codes & 0x7f;
  const floatv magnitude = rest < 8 ? convert_floatv(rest) * 0x1p-9f : VECTOR_OF(as_float)((rest << 20) + (120 << 23));
  return codes < 128 ? magnitude : -magnitude;
#else
  return convert_floatv(codes);
#endif
}

INLINE Pair load_pair(global const uchar* p) {
  Pair pair;
#if defined(W_FLOAT_TYPE)
  pair.even = LOAD_VECTOR(W_FLOAT_TYPE, (global const STORED(W_FLOAT_TYPE)*)p);
  pair.odd = LOAD_VECTOR(W_FLOAT_TYPE, (global const STORED(W_FLOAT_TYPE)*)p + W_TILE);
#elif W_BITS == 8
  pair.even = decode_vector(convert_intv(*(global const ucharv*)p) ^ W_FLIP);
  pair.odd = decode_vector(convert_intv(*(global const ucharv*)(p + W_TILE)) ^ W_FLIP);
#else
  const intv codes = convert_intv(*(global const ucharv*)p) ^ (W_FLIP * 17);
  pair.even = decode_vector(codes & 15);
  pair.odd = decode_vector(codes >> 4);
#endif
  return pair;
}

// Copies a span of x * gamma, with zeros past K, and returns the sums of those values and of the squares of x.
INLINE float2 stage_span(global const float* input, global const float* gamma, int first_k, float* staged) {
  floatv total = 0.0f, squares = 0.0f;
  if (SPAN % VECTOR == 0 && (K % SPAN == 0 || first_k + SPAN <= K)) {
    UNROLL
    for (int i = 0; i < SPAN / VECTOR; ++i) {
      floatv v = VECTOR_OF(vload)(i, input + first_k);
      squares += v * v;
      if (HAS_NORM) v *= VECTOR_OF(vload)(i, gamma + first_k);
      VECTOR_OF(vstore)(v, i, staged);
      total += v;
    }
  } else {
    for (int i = 0; i < SPAN; ++i) {
      const float v = first_k + i < K ? input[first_k + i] : 0.0f;
      staged[i] = first_k + i < K ? v * GAMMA(first_k + i) : 0.0f;
      total.x += staged[i], squares.x += v * v;
    }
  }
  return (float2)(vector_sum(total), vector_sum(squares));
}

KERNEL fc_vector(FC_ARGUMENTS) {
  // Row blocks vary fastest, so a tile's weights stay in the cache while they are needed.
  const int first_row = get_group_id(0) * ROWS, first_n = get_group_id(1) * W_TILE;
  if (IS_IDLE(first_row)) return;
  const size_t n = FIRST_WEIGHT_ROW(first_row) + first_n;
  floatv sums[ROWS][PARTS];
  float squares[ROWS], staged[ROWS][SPAN];
  UNROLL
  for (int r = 0; r < ROWS; ++r) {
    squares[r] = 0.0f;
    UNROLL
    for (int p = 0; p < PARTS; ++p) sums[r][p] = 0.0f;
  }

  for (int first_k = 0; first_k < K; first_k += SPAN) {
    global const uchar* codes = codes_at(weights, n, first_k);
    const int pairs = K % SPAN == 0 ? SPAN / 2 : min(SPAN, W_COLUMNS - first_k) / 2;
    float span_sum;
    UNROLL
    for (int r = 0; r < ROWS; ++r) {
      const float2 totals = stage_span(INPUT_ROW(first_row + r), gamma, first_k, staged[r]);
      span_sum = totals.x, squares[r] += totals.y;
    }

#if ROWS == 1 && !ODD_GROUPS
    // For one row it is cheaper to scale each span's sum than each weight.
    floatv even[PARTS], odd[PARTS];
    UNROLL
    for (int p = 0; p < PARTS; ++p) even[p] = -span_sum * load_zeros(weights, n + p * VECTOR, first_k), odd[p] = 0.0f;
    for (int i = 0; i < pairs; ++i, codes += PAIR_BYTES) {
      UNROLL
      for (int line = 0; line < PAIR_BYTES; line += 64) prefetch_line(codes + line + PREFETCH);
      UNROLL
      for (int p = 0; p < PARTS; ++p) {
        const Pair pair = load_pair(codes + p * VECTOR * max(W_BITS / 8, 1));
        even[p] += staged[0][2 * i] * pair.even;
        odd[p] += staged[0][2 * i + 1] * pair.odd;
      }
    }
    UNROLL
    for (int p = 0; p < PARTS; ++p) sums[0][p] += (even[p] + odd[p]) * load_scales(weights, n + p * VECTOR, first_k);
#else
    floatv scale[2][PARTS], offset[2][PARTS];
    UNROLL
    for (int i = 0; i < 2 * PARTS; ++i) {
      const int side = i / PARTS, p = i % PARTS, k = first_k + (ODD_GROUPS ? side : 0);
      scale[side][p] = load_scales(weights, n + p * VECTOR, k);
      offset[side][p] = -load_zeros(weights, n + p * VECTOR, k) * scale[side][p];
    }
    for (int i = 0; i < pairs; ++i, codes += PAIR_BYTES) {
      prefetch_line(codes + PREFETCH);
      UNROLL
      for (int side = 0; side < 2; ++side) {
        floatv w[PARTS];
        UNROLL
        for (int p = 0; p < PARTS; ++p) {
          const Pair pair = load_pair(codes + p * VECTOR * max(W_BITS / 8, 1));
          w[p] = side == 0 ? pair.even : pair.odd;
#ifdef W_SCALE_TYPE
          w[p] = w[p] * scale[side][p] + offset[side][p];
#endif
        }
        UNROLL
        for (int j = 0; j < ROWS * PARTS; ++j)
          sums[j / PARTS][j % PARTS] += staged[j / PARTS][2 * i + side] * w[j % PARTS];
      }
    }
#endif
  }

  Lanes results[ROWS][PARTS];
  UNROLL
  for (int j = 0; j < ROWS * PARTS; ++j) {
    results[j / PARTS][j % PARTS].all = sums[j / PARTS][j % PARTS] * norm_factor(squares[j / PARTS]);
  }
  for (int r = 0; r < ROWS; ++r) {
    for (int i = 0; i < W_TILE; i += 2) {
      FINISH_PAIR(first_row + r, first_n + i, vload2(0, &results[r][i / VECTOR].at[i % VECTOR]));
    }
  }
}
