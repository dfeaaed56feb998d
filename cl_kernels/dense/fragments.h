// Moves f16 matrices from global through local memory into the fragments of mma.h.
#pragma once
#include "mma.h"

// NVIDIA's compiler ignores the limit for a kernel that states its work-group size.
#ifdef LIMITS_REGISTERS
#undef KERNEL
#define KERNEL kernel void
#endif

// Unrolled, each of these kernels takes a CPU's compiler half a minute.
#ifdef PTX_EMULATED
#undef UNROLL
#define UNROLL KEEP_LOOP
#endif

#if INLINE_PTX

// Four 8 x 8 matrices. Lane l names row l % 8 of matrix l / 8, and gets [g][2t, 2t+1] of each.
INLINE uint4 read_fragments(local const uint4* vectors, int row) {
  uint x, y, z, w;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
               : "r"((uint)(size_t)(vectors + row))
               : "memory");
  return (uint4)(x, y, z, w);
}

// The same, but a lane gets [2t, 2t+1][g].
INLINE uint4 read_transposed_fragments(local const uint4* vectors, int row) {
  uint x, y, z, w;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
               : "r"((uint)(size_t)(vectors + row))
               : "memory");
  return (uint4)(x, y, z, w);
}

// These two do nothing unless `wanted`. A branch around them would hold up the wgmma instructions on either side.
#define IF_WANTED(instruction) "{.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p " instruction "}"

INLINE void copy_async_or_zero(bool wanted, local uint4* to, global const uint4* from, bool exists) {
  asm volatile(IF_WANTED("cp.async.cg.shared.global [%0], [%1], 16, %3;")::"r"((uint)(size_t)to), "l"(from),
               "r"((uint)wanted), "r"(exists ? 16 : 0)
               : "memory");
}

INLINE void copy_float_async(bool wanted, local float* to, global const float* from) {
  asm volatile(IF_WANTED("cp.async.ca.shared.global [%0], [%1], 4;")::"r"((uint)(size_t)to), "l"(from),
               "r"((uint)wanted)
               : "memory");
}

#else

EMULATED uint4 read_fragments(local const uint4* vectors, int row) {
  const int g = subgroup_lane() / 4, t = subgroup_lane() % 4;
  uint words[4];
  for (int i = 0; i < 4; ++i) words[i] = ((local const uint*)(vectors + intel_sub_group_shuffle(row, 8 * i + g)))[t];
  return vload4(0, words);
}

EMULATED uint4 read_transposed_fragments(local const uint4* vectors, int row) {
  const uint4 a = read_fragments(vectors, row);
  return (uint4)(transpose_8x8(a.x), transpose_8x8(a.y), transpose_8x8(a.z), transpose_8x8(a.w));
}

INLINE void copy_async_or_zero(bool wanted, local uint4* to, global const uint4* from, bool exists) {
  if (wanted) *to = exists ? *from : (uint4)0;
}

INLINE void copy_float_async(bool wanted, local float* to, global const float* from) {
  if (wanted) *to = *from;
}

#endif

// Where rows of eight vectors keep one of them, so that neither a row nor a column has two in the same banks. This is
// also wgmma's 128-byte swizzle.
INLINE int swizzle(uint row, uint vector) { return 8 * row + (vector ^ row % 8); }

// Over the four lanes that hold a row of a fragment.
INLINE float row_max(float x) {
  x = fmax(x, subgroup_xor(x, 1));
  return fmax(x, subgroup_xor(x, 2));
}

INLINE float row_sum(float x) {
  x += subgroup_xor(x, 1);
  return x + subgroup_xor(x, 2);
}
