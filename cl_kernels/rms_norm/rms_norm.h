// What the RMSNorm kernels share. All sums are f32.
//
//   s = x + residual                                   with ADDS_BEFORE, which also stores s, rounded, in `sum`
//   s = norm(x) * x_weight + norm(other) * other_weight       with X_EPSILON and OTHER_EPSILON
//   y = s / sqrt(mean(s^2) + EPSILON) * (WEIGHT_OFFSET + weight)          from the unrounded s
//   y += residual                                      with ADDS_AFTER
//   y *= FACTOR                                        if there is one
//
// `y` may be `x`, and `sum` may be `residual`. Constants: TYPE, WEIGHT_TYPE, WIDTH, VECTOR (which divides WIDTH and the
// strides), and those above.
#pragma once
#include "subgroup.h"
#include "vector.h"

#define VECTORS (WIDTH / VECTOR)

typedef STORED(TYPE) Element;
typedef STORED(WEIGHT_TYPE) Weight;

#define RMS_NORM_ARGUMENTS                                                                                 \
  global const Element *x, global const Weight *weight, global const Element *residual, global Element *y, \
      global Element *sum, long x_stride, long residual_stride, global const Weight *x_weight,             \
      global const Element *other, global const Weight *other_weight

#define MOVE_TO_ROW(row)                                                                                     \
  x += (row)*x_stride, y += (row)*x_stride, residual += (row)*residual_stride, sum += (row)*residual_stride, \
      other += (row)*WIDTH

// Rows pass through once, so where the caches can be told that, they are.
#if INLINE_PTX

#define IS_WIDE (sizeof(STORED_VECTOR(TYPE)) == 16)

typedef union {
  uint4 words;
  STORED_VECTOR(TYPE) elements;
} Wide;

INLINE floatv load_once(global const Element* p) {
  if (!IS_WIDE) return LOAD_VECTOR(TYPE, p);
  uint x, y, z, w;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(p));
  const Wide wide = {(uint4)(x, y, z, w)};
  return WIDEN_VECTOR(TYPE, wide.elements);
}

INLINE void store_once(global Element* p, floatv v) {
  Wide wide;
  wide.elements = PASTE(narrow_vector_, TYPE)(v);
  if (!IS_WIDE) {
    *(global STORED_VECTOR(TYPE)*)p = wide.elements;
  } else {
    asm volatile("st.global.cs.v4.u32 [%4], {%0,%1,%2,%3};" ::"r"(wide.words.x), "r"(wide.words.y), "r"(wide.words.z),
                 "r"(wide.words.w), "l"(p)
                 : "memory");
  }
}

#else
#define load_once(p) LOAD_VECTOR(TYPE, p)
#define store_once(p, v) STORE_VECTOR(TYPE, p, v)
#endif

INLINE float norm_factor(float squares, float epsilon) { return 1.0f / sqrt(squares / WIDTH + epsilon); }

// What a row of s is made of. `factors` are those of the norms of x and of the other rows.
typedef struct {
  global const Element *x, *residual, *other;
  global const Weight *x_weight, *other_weight;
  float2 factors;
} Summands;

#define SUMMANDS(shared) with_factors((Summands){x, residual, other, x_weight, other_weight, (float2)1.0f}, shared)

INLINE Summands with_factors(Summands row, local float* shared) {
#ifdef OTHER_EPSILON
  floatv x_squares = 0.0f, other_squares = 0.0f;
  for (int i = get_local_id(0); i < VECTORS; i += GROUP_SIZE) {
    const floatv x = LOAD_VECTOR(TYPE, row.x + i * VECTOR), other = LOAD_VECTOR(TYPE, row.other + i * VECTOR);
    x_squares += x * x, other_squares += other * other;
  }
  row.factors.x = norm_factor(group_sum(vector_sum(x_squares), shared), X_EPSILON);
  row.factors.y = norm_factor(group_sum(vector_sum(other_squares), shared), OTHER_EPSILON);
#endif
  return row;
}

INLINE floatv load_sum(Summands row, int i) {
  const int at = i * VECTOR;
#ifdef ADDS_BEFORE
  return load_once(row.x + at) + load_once(row.residual + at);
#elif defined(OTHER_EPSILON)
  return LOAD_VECTOR(TYPE, row.x + at) * row.factors.x * LOAD_VECTOR(WEIGHT_TYPE, row.x_weight + at) +
         LOAD_VECTOR(TYPE, row.other + at) * row.factors.y * LOAD_VECTOR(WEIGHT_TYPE, row.other_weight + at);
#else
  return LOAD_VECTOR(TYPE, row.x + at);
#endif
}

INLINE void store_results(floatv weight, global const Element* residual, global Element* y, global Element* sum, int i,
                          floatv s, float factor) {
  floatv result = s * factor * (WEIGHT_OFFSET + weight);
#ifdef ADDS_BEFORE
  store_once(sum + i * VECTOR, s);
#elif defined(ADDS_AFTER)
  result += LOAD_VECTOR(TYPE, residual + i * VECTOR);
#endif
#ifdef FACTOR
  result *= FACTOR;
#endif
  store_once(y + i * VECTOR, result);
}
