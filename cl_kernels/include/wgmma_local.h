// Two more forms of wgmma.h's instruction, as FlashAttention needs them: with A in local memory too, and with B
// transposed. Also what a kernel needs whose warpgroups have different jobs.
//
// Constants: those of wgmma.h, and TRANSPOSED_N (64 or 128).
#pragma once
#include "wgmma.h"

// The 16-byte vectors of a block of A, which is laid out like one of B, and of a block of B.
#define A_BLOCK_VECTORS (8 * 64)
#define B_BLOCK_VECTORS (8 * WGMMA_N)

#if INLINE_PTX

// Beside the address: the distances between blocks and between octets of lines, in units of 16 bytes; the swizzle.
INLINE ulong wgmma_descriptor(uint address) { return address | B_BLOCK_VECTORS << 16 | 64ul << 32 | 1ul << 62; }

#define WGMMA_OF(n) "wgmma.mma_async.sync.aligned.m64n%[n]k16.f32.f16.f16 {" PASTE(SUM_NAMES_, n) "}, "

// As `wgmma`, with A from the same step of consecutive blocks of 64 rows.
INLINE void wgmma_local(float* sums, WgmmaBlocks a, WgmmaBlocks b, int step, bool accumulates) {
  asm volatile(
      SM_90A("{.reg .pred p; setp.ne.u32 p, %[adds], 0; " WGMMA_OF(WGMMA_N) "%[a], %[b], p, 1, 1, 0, 0;}")
      : SUMS(sums)
      : [n] "n"(WGMMA_N), [a] "l"(wgmma_descriptor(a + step / 4 * A_BLOCK_VECTORS + step % 4 * 2)),
        [b] "l"(wgmma_descriptor(b + step / 4 * B_BLOCK_VECTORS + step % 4 * 2)), [adds] "r"((uint)accumulates));
}

// C[64][TRANSPOSED_N] += A * B, where B's rows are the `step`-th 16 of the WGMMA_N lines of the blocks from `block` on.
INLINE void wgmma_transposed(float* sums, uint4 a, WgmmaBlocks b, int block, int step) {
  asm volatile(SM_90A(WGMMA_OF(TRANSPOSED_N) "{%[x],%[y],%[z],%[w]}, %[b], 1, 1, 1, 1;")
               : PASTE(SUMS_, TRANSPOSED_N)(sums)
               : [n] "n"(TRANSPOSED_N), [x] "r"(a.x), [y] "r"(a.y), [z] "r"(a.z), [w] "r"(a.w),
                 [b] "l"(wgmma_descriptor(b + block * B_BLOCK_VECTORS + step * 8 * 16)));
}

INLINE void pin_transposed_sums(float* sums) { asm volatile("" : PASTE(SUMS_, TRANSPOSED_N)(sums)); }

// Goes between ordinary stores to local memory and a wgmma that reads them.
INLINE void fence_before_wgmma(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// All the warps of a warpgroup give registers up, or wait for them, so that each lane has `count`.
#define SHRINK_REGISTERS(count) asm volatile(SM_90A("setmaxnreg.dec.sync.aligned.u32 %0;")::"n"(count))
#define GROW_REGISTERS(count) asm volatile(SM_90A("setmaxnreg.inc.sync.aligned.u32 %0;")::"n"(count))

#else

INLINE uint local_word(WgmmaBlocks block, int line, int vector) {
  return ((local const uint*)(block + swizzled(line, vector)))[subgroup_lane() % 4];
}

EMULATED void wgmma_local(float* sums, WgmmaBlocks a, WgmmaBlocks b, int step, bool accumulates) {
  const int row = subgroup_index() % 4 * 16 + subgroup_lane() / 4, vector = step % 4 * 2;
  a += step / 4 * A_BLOCK_VECTORS;
  wgmma(sums,
        (uint4)(local_word(a, row, vector), local_word(a, row + 8, vector), local_word(a, row, vector + 1),
                local_word(a, row + 8, vector + 1)),
        b, step, accumulates);
}

EMULATED void wgmma_transposed(float* sums, uint4 a, WgmmaBlocks b, int block, int step) {
  const int line = 16 * step + subgroup_lane() / 4;
  for (int octet = 0; octet < TRANSPOSED_N / 8; ++octet) {
    local const uint4* from = b + (block + octet / 8) * B_BLOCK_VECTORS;
    const uint2 column =
        (uint2)(transpose_8x8(local_word(from, line, octet % 8)), transpose_8x8(local_word(from, line + 8, octet % 8)));
    vstore4(mma(a, column, vload4(octet, sums)), octet, sums);
  }
}

INLINE void pin_transposed_sums(float* sums) {}
INLINE void fence_before_wgmma(void) {}

#endif
