// What the RMSNorm kernels share. All sums are f32.
//
//   s = x + residual                                   with ADDS_BEFORE, which also stores s, rounded, in `sum`
//   y = s / sqrt(mean(s^2) + EPSILON) * (WEIGHT_OFFSET + weight)          from the unrounded s
//   y += residual                                      with ADDS_AFTER
//
// `y` may be `x`, and `sum` may be `residual`. Constants: TYPE, WEIGHT_TYPE, WIDTH, VECTOR (which divides WIDTH and the
// strides), and those above.
#pragma once
#include "subgroup.h"
#include "vector.h"

#define VECTORS (WIDTH / VECTOR)

typedef STORED(TYPE) Element;

#define RMS_NORM_ARGUMENTS                                                                            \
  global const Element *x, global const STORED(WEIGHT_TYPE) * weight, global const Element *residual, \
      global Element *y, global Element *sum, long x_stride, long residual_stride

#define MOVE_TO_ROW(row) \
  x += (row)*x_stride, y += (row)*x_stride, residual += (row)*residual_stride, sum += (row)*residual_stride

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

INLINE floatv load_sum(global const Element* x, global const Element* residual, int i) {
#ifdef ADDS_BEFORE
  return load_once(x + i * VECTOR) + load_once(residual + i * VECTOR);
#else
  return LOAD_VECTOR(TYPE, x + i * VECTOR);
#endif
}

INLINE float norm_factor(float squares) { return 1.0f / sqrt(squares / WIDTH + EPSILON); }

INLINE void store_results(floatv weight, global const Element* residual, global Element* y, global Element* sum, int i,
                          floatv s, float factor) {
  floatv result = s * factor * (WEIGHT_OFFSET + weight);
#ifdef ADDS_BEFORE
  store_once(sum + i * VECTOR, s);
#elif defined(ADDS_AFTER)
  result += LOAD_VECTOR(TYPE, residual + i * VECTOR);
#endif
  store_once(y + i * VECTOR, result);
}
