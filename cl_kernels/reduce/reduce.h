// What the reductions over the middle axis of [outer][size][inner] share: the running result and how two combine.
//
// Constants: TYPE, OUTPUT_TYPE, NUMBER (what it accumulates in: float, long or ulong), IDENTITY, and either
// COMBINE(a, b), or AHEAD(a, b) for the extremes. Of those NaN wins, then the first on a tie; with INDEX_TYPE the
// winner's position is stored too. A floating-point result is divided by `divisor`.
#pragma once
#include "handover.h"

#define REDUCE_ARGUMENTS                                                                                              \
  global const STORED(TYPE)*restrict x, global STORED(OUTPUT_TYPE)*restrict values, global uchar *restrict positions, \
      global uint *partials, global uint *counters, long outer, long size, long inner, long divisor

typedef struct {
  NUMBER value;
#ifdef INDEX_TYPE
  long position;
#endif
} Result;

INLINE Result result_of(NUMBER value, long position) {
  Result result;
  result.value = value;
#ifdef INDEX_TYPE
  result.position = position;
#endif
  return result;
}

INLINE Result nothing(void) { return result_of(IDENTITY, LONG_MAX); }

#ifdef AHEAD
INLINE bool beats(NUMBER a, NUMBER b) { return AHEAD(a, b) || (a != a && b == b); }
#endif

INLINE Result combine(Result a, Result b) {
#ifdef INDEX_TYPE
  return beats(b.value, a.value) || (!beats(a.value, b.value) && b.position < a.position) ? b : a;
#elif defined(AHEAD)
  return beats(b.value, a.value) ? b : a;
#else
  return result_of(COMBINE(a.value, b.value), 0);
#endif
}

// Cheaper than combine, for an element that lies behind all those in `a`.
INLINE Result append(Result a, STORED(TYPE) element, long position) {
  const Result b = result_of(WIDEN(TYPE, element), position);
#ifdef INDEX_TYPE
  return beats(b.value, a.value) ? b : a;
#else
  return combine(a, b);
#endif
}

INLINE void store_result(global STORED(OUTPUT_TYPE) * values, global uchar* positions, size_t i, Result result,
                         long divisor) {
#ifdef DIVIDES
  result.value = divisor == 0 && (NUMBER)0.5f == 0 ? 0 : result.value / (NUMBER)divisor;
#endif
  if (values) STORE(OUTPUT_TYPE, values, i, result.value);
#ifdef INDEX_TYPE
  // Nothing is ahead of the identity only if every element equals it.
  ((global STORED(INDEX_TYPE)*)positions)[i] = result.position == LONG_MAX ? 0 : result.position;
#endif
}

#ifdef VECTOR

// VECTOR elements from an address aligned to all of them. PACK is an integer vector of that size.
typedef union {
  PACK all;
  STORED(TYPE) at[VECTOR];
} Pack;

INLINE Pack load_pack(global const STORED(TYPE) * p) {
  Pack pack;
  pack.all = *(global const PACK*)p;
  return pack;
}

// Sets VECTOR results from every LANES-th pack in [first, end), with LOADS in flight. Pack i lies at start + i * step.
#define REDUCE_PACKS(results, start, step, first, end)                                                             \
  UNROLL                                                                                                           \
  for (int e = 0; e < VECTOR; ++e) results[e] = nothing();                                                         \
  long i = first;                                                                                                  \
  for (; i + (LOADS - 1) * LANES < end; i += LOADS * LANES) {                                                      \
    Pack packs[LOADS];                                                                                             \
    UNROLL                                                                                                         \
    for (int l = 0; l < LOADS; ++l) packs[l] = load_pack(start + (i + l * LANES) * step);                          \
    UNROLL                                                                                                         \
    for (int j = 0; j < LOADS * VECTOR; ++j) {                                                                     \
      results[j % VECTOR] = append(results[j % VECTOR], packs[j / VECTOR].at[j % VECTOR], i + j / VECTOR * LANES); \
    }                                                                                                              \
  }                                                                                                                \
  for (; i < end; i += LANES) {                                                                                    \
    const Pack pack = load_pack(start + i * step);                                                                 \
    UNROLL                                                                                                         \
    for (int e = 0; e < VECTOR; ++e) results[e] = append(results[e], pack.at[e], i);                               \
  }

#define RESULT_WORDS (sizeof(Result) / 4)

typedef union {
  Result result;
  uint words[RESULT_WORDS];
} ResultWords;

INLINE void publish_result(global uint* partials, size_t i, Result result) {
  const ResultWords both = {result};
  UNROLL
  for (int w = 0; w < RESULT_WORDS; ++w) publish(partials + i * RESULT_WORDS + w, both.words[w]);
}

INLINE Result observe_result(global uint* partials, size_t i) {
  ResultWords both;
  UNROLL
  for (int w = 0; w < RESULT_WORDS; ++w) both.words[w] = observe(partials + i * RESULT_WORDS + w);
  return both.result;
}

// A tree over `lanes` items that lie `stride` apart in the work-group. The first of them gets the result.
INLINE Result combine_in_group(Result own, local Result* shared, int lane, int lanes, int stride) {
  for (int step = lanes / 2; step > 0; step /= 2) {
    shared[get_local_id(0)] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane < step) own = combine(own, shared[get_local_id(0) + step * stride]);
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  return own;
}

#endif
