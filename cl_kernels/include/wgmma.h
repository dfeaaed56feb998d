// Hopper's asynchronous tensor-core instruction, C[64][WGMMA_N] += A[64][16] * B[16][WGMMA_N], which the four warps of
// a warpgroup start together. The launch must set `needs_sm_90a`.
//
// Each warp has 16 rows of A and C in registers, as mma.h lays them out, with C's octets of columns one after another.
// B is a step of consecutive blocks in local memory. A block has 64 f16 for each of its columns, from a multiple of
// 1,024 bytes on, in the order of `swizzled`. Constants: WGMMA_N (8, 16, 32, 48, 64, 96 or 128).
#pragma once
#include "mma.h"

#define WGMMA_SUMS (WGMMA_N / 2)

// Where a block keeps the `vector`-th 16 bytes of a column: the 128-byte swizzle.
INLINE int swizzled(int column, int vector) { return 8 * column + (vector ^ column % 8); }

#if INLINE_PTX

// The driver compiles for sm_90, so these lines are comments until graph/ocl/sm_90a.cpp has changed the target.
#define SM_90A(instruction) "//sm_90a " instruction "\n"

#define SUM_NAMES_8 "%0,%1,%2,%3"
#define SUM_NAMES_16 SUM_NAMES_8 ",%4,%5,%6,%7"
#define SUM_NAMES_32 SUM_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SUM_NAMES_48 SUM_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SUM_NAMES_64 SUM_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SUM_NAMES_96 SUM_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SUM_NAMES_128 SUM_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

#define SUMS_8(c) "+f"((c)[0]), "+f"((c)[1]), "+f"((c)[2]), "+f"((c)[3])
#define SUMS_16(c) SUMS_8(c), SUMS_8(c + 4)
#define SUMS_32(c) SUMS_16(c), SUMS_16(c + 8)
#define SUMS_48(c) SUMS_32(c), SUMS_16(c + 16)
#define SUMS_64(c) SUMS_32(c), SUMS_32(c + 16)
#define SUMS_96(c) SUMS_64(c), SUMS_32(c + 32)
#define SUMS_128(c) SUMS_64(c), SUMS_64(c + 32)

#define SUM_NAMES PASTE(SUM_NAMES_, WGMMA_N)
#define SUMS PASTE(SUMS_, WGMMA_N)

#define WGMMA_TEXT "wgmma.mma_async.sync.aligned.m64n%[n]k16.f32.f16.f16 {" SUM_NAMES "}, {%[x],%[y],%[z],%[w]}, %[b], "
#define WGMMA(accumulates)                                  \
  asm volatile(SM_90A(WGMMA_TEXT #accumulates ", 1, 1, 0;") \
               : SUMS(sums)                                 \
               : [n] "n"(WGMMA_N), [x] "r"(a.x), [y] "r"(a.y), [z] "r"(a.z), [w] "r"(a.w), [b] "l"(descriptor))

// The address of the first block, in units of 16 bytes.
typedef uint WgmmaBlocks;

// The reduction changes nothing, but leaves the address in a uniform register, where the instruction needs it.
INLINE WgmmaBlocks wgmma_blocks(local const uint4* first) {
  return warp_largest_uint((uint)(size_t)first >> 4 & 0x3fff);
}

// Unless it `accumulates`, it overwrites `sums`. Neither they nor the registers of `a` are free until WGMMA_WAIT has
// seen the end.
INLINE void wgmma(float* sums, uint4 a, WgmmaBlocks blocks, int step, bool accumulates) {
  // The fields: the address, and the distance between octets of columns, both in units of 16 bytes; the swizzle.
  const uint address = blocks + step / 4 * 8 * WGMMA_N + step % 4 * 2;
  const ulong descriptor = address | 64ul << 32 | 1ul << 62;
  if (accumulates) {
    WGMMA(1);
  } else {
    WGMMA(0);
  }
}

// Goes between writing registers and a wgmma that reads them.
INLINE void wgmma_fence(void) { asm volatile(SM_90A("wgmma.fence.sync.aligned;")::: "memory"); }
INLINE void wgmma_commit(void) { asm volatile(SM_90A("wgmma.commit_group.sync.aligned;")::: "memory"); }
#define WGMMA_WAIT(groups_left) asm volatile(SM_90A("wgmma.wait_group.sync.aligned %0;")::"n"(groups_left) : "memory")

// Goes between other writes to local memory than bulk copies and a wgmma that reads them.
INLINE void fence_before_wgmma_reads(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// These keep the compiler from moving the values' arithmetic across a fence or a wait.
INLINE void pin_sums(float* sums) { asm volatile("" : SUMS(sums)); }
INLINE void pin_pair(float2 pair) { asm volatile("" ::"f"(pair.x), "f"(pair.y)); }
INLINE uint4 pin_fragment(uint4 a) {
  uint x = a.x, y = a.y, z = a.z, w = a.w;
  asm volatile("" : "+r"(x), "+r"(y), "+r"(z), "+r"(w));
  return (uint4)(x, y, z, w);
}

#else

typedef local const uint4* WgmmaBlocks;
INLINE WgmmaBlocks wgmma_blocks(local const uint4* first) { return first; }

EMULATED void wgmma(float* sums, uint4 a, WgmmaBlocks blocks, int step, bool accumulates) {
  local const uint4* block = blocks + step / 4 * 8 * WGMMA_N;
  step %= 4;
  for (int octet = 0; octet < WGMMA_N / 8; ++octet) {
    const int column = 8 * octet + subgroup_lane() / 4, word = subgroup_lane() % 4;
    const uint2 b = (uint2)(((local const uint*)(block + swizzled(column, 2 * step)))[word],
                            ((local const uint*)(block + swizzled(column, 2 * step + 1)))[word]);
    vstore4(mma(a, b, accumulates ? vload4(octet, sums) : 0.0f), octet, sums);
  }
}

INLINE void wgmma_fence(void) {}
INLINE void wgmma_commit(void) {}
INLINE void fence_before_wgmma_reads(void) {}
#define WGMMA_WAIT(groups_left)
INLINE void pin_sums(float* sums) {}
INLINE void pin_pair(float2 pair) {}
INLINE uint4 pin_fragment(uint4 a) { return a; }

#endif
