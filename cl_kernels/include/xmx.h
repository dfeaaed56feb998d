// Intel's matrix units (XMX, the `dpas` instruction), through cl_intel_subgroup_matrix_multiply_accumulate.
//
// A sub-group of 8 or 16 lanes computes C[8][lanes] += A[8][16] * B[16][lanes], from f16 into f32. Lane l holds column
// l of C, and column l of B as 8 pairs. Of each row of A it holds elements 2l and 2l + 1 among 8 lanes, and element l
// among 16, so either way a *fragment* of A is a block read of its rows, laid end to end.
//
// With XMX_EMULATED, shuffles stand in for the built-in.
#pragma once
#include "subgroup.h"

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

// The f16 elements in a fragment of A, and the pairs in one of B.
#define XMX_A_ELEMENTS 128
#define XMX_B_PAIRS (8 * SUBGROUP_SIZE)

#if SUBGROUP_SIZE == 8
typedef int8 XmxA;
typedef uint XmxWord;
#define XMX_READ_A(p) as_int8(intel_sub_group_block_read8(p))
#else
typedef short8 XmxA;
typedef ushort XmxWord;
#define XMX_READ_A(p) as_short8(intel_sub_group_block_read_us8(p))
#endif
typedef int8 XmxB;

INLINE int xmx_pair(float even, float odd) { return as_int((half2)((half)even, (half)odd)); }

INLINE float8 xmx_widen(uint8 low_halves) { return convert_float8(as_half8(convert_ushort8(low_halves))); }

// The built-in as its specification defines it. Inlined, it would take the compiler a minute for some kernels.
static __attribute__((noinline)) float8 xmx_emulate(XmxA a, XmxB b, float8 c) {
  const uint8 own = convert_uint8(a);
  KEEP_LOOP
  for (uint pair = 0; pair < 8; ++pair, b = b.s12345670) {
    const uint8 even = intel_sub_group_shuffle(own, SUBGROUP_SIZE == 8 ? pair : 2 * pair);
    const uint8 odd = SUBGROUP_SIZE == 8 ? even >> 16 : intel_sub_group_shuffle(own, 2 * pair + 1);
    const float2 factors = convert_float2(as_half2(b.s0));
    c += xmx_widen(even) * factors.x + xmx_widen(odd) * factors.y;
  }
  return c;
}

// Element i of lane l is p[i * SUBGROUP_SIZE + l], as in a block read.
#define XMX_GATHER(p)                                                                                    \
  ((p)[subgroup_lane()], (p)[subgroup_lane() + SUBGROUP_SIZE], (p)[subgroup_lane() + 2 * SUBGROUP_SIZE], \
   (p)[subgroup_lane() + 3 * SUBGROUP_SIZE], (p)[subgroup_lane() + 4 * SUBGROUP_SIZE],                   \
   (p)[subgroup_lane() + 5 * SUBGROUP_SIZE], (p)[subgroup_lane() + 6 * SUBGROUP_SIZE],                   \
   (p)[subgroup_lane() + 7 * SUBGROUP_SIZE])

// Fragments in memory are aligned to 16 bytes.
INLINE XmxA xmx_load_a(global const ushort* p) { return XMX_READ_A((global const XmxWord*)p); }

#ifdef XMX_EMULATED

#ifndef xmx_multiply
#define xmx_multiply xmx_emulate
#endif
// The CPU runtime has no block reads of local memory.
INLINE XmxA xmx_load_local_a(local const ushort* p) {
#if SUBGROUP_SIZE == 8
  return (int8)XMX_GATHER((local const int*)p);
#else
  return (short8)XMX_GATHER((local const short*)p);
#endif
}
INLINE XmxB xmx_load_local_b(local const int* p) { return (int8)XMX_GATHER(p); }

#else

// Compilers of 2022 have these, but do not declare them.
#ifndef cl_intel_subgroup_matrix_multiply_accumulate
float8 __attribute__((overloadable)) intel_sub_group_f16_f16_matrix_mad_k16(XmxA a, XmxB b, float8 c);
#endif
#ifndef cl_intel_subgroup_local_block_io
uint8 __attribute__((overloadable)) intel_sub_group_block_read8(local const uint* p);
ushort8 __attribute__((overloadable)) intel_sub_group_block_read_us8(local const ushort* p);
#endif
#define xmx_multiply intel_sub_group_f16_f16_matrix_mad_k16
INLINE XmxA xmx_load_local_a(local const ushort* p) { return XMX_READ_A((local const XmxWord*)p); }
INLINE XmxB xmx_load_local_b(local const int* p) { return as_int8(intel_sub_group_block_read8((local const uint*)p)); }

#endif

// Gives the elements of a lane's column an index.
typedef union {
  float8 all;
  float at[8];
} XmxSums;

typedef union {
  XmxB all;
  int at[8];
} XmxPairs;
