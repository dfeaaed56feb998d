// TMA: copies from global to local memory that one lane starts and no lane carries out (compute capability 9.0), and
// the mbarriers that report their end. Addresses and sizes are multiples of 16 bytes.
//
// With BULK_COPIES as 0, only what compute capability 8.0 has may be used: the mbarriers without their bytes.
#pragma once
#include "watchdog.h"

#ifndef BULK_COPIES
#define BULK_COPIES 1
#endif

// Completes a phase once its arrivals, and the bytes that they expect, have come. Its phases are 0 and 1 in turn.
typedef ulong Mbarrier;

#if INLINE_PTX

#define LOCAL_ADDRESS(p) "r"((uint)(size_t)(p))

#if BULK_COPIES
#define POLL_MBARRIER "mbarrier.try_wait.parity.shared::cta.b64"
#define MOST_POLLS MOST_TRIPS
#else
// This one returns at once.
#define POLL_MBARRIER "mbarrier.test_wait.parity.shared::cta.b64"
#define MOST_POLLS (64 * MOST_TRIPS)
#endif

INLINE void mbarrier_init(local Mbarrier* mbarrier, uint arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::LOCAL_ADDRESS(mbarrier), "r"(arrivals) : "memory");
#if BULK_COPIES
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// True in one lane of the warp. Unlike a test of the lane's number it shows the compiler that, which shortens bulk
// copies.
INLINE bool is_elected(void) {
  uint elected;
  asm volatile("{.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

INLINE void mbarrier_arrive(local Mbarrier* mbarrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::LOCAL_ADDRESS(mbarrier) : "memory");
}

INLINE void mbarrier_arrive_expect_tx(local Mbarrier* mbarrier, uint bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::LOCAL_ADDRESS(mbarrier), "r"(bytes)
               : "memory");
}

// For data that is read once: it is the first to leave the L2 cache.
INLINE void copy_bulk(local void* to, global const void* from, uint bytes, local Mbarrier* mbarrier) {
  ulong policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          LOCAL_ADDRESS(to),
      "l"(from), "r"(bytes), LOCAL_ADDRESS(mbarrier), "l"(policy)
      : "memory");
}

INLINE void copy_bulk_cached(local void* to, global const void* from, uint bytes, local Mbarrier* mbarrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::LOCAL_ADDRESS(to),
      "l"(from), "r"(bytes), LOCAL_ADDRESS(mbarrier)
      : "memory");
}

// Goes between ordinary stores to global memory and the bulk copies that read them.
INLINE void fence_before_bulk_copies(void) { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// For pieces too small for a bulk copy. The rest of the 128-byte line comes into the L2 cache.
INLINE void copy_async_with_line(local uint4* to, global const uint4* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::LOCAL_ADDRESS(to), "l"(from) : "memory");
}

// This lane's arrival comes once its copy_async_with_line calls have ended.
INLINE void mbarrier_arrive_after_copies(local Mbarrier* mbarrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::LOCAL_ADDRESS(mbarrier) : "memory");
}

// The watchdog's loop is written out, since around count_trip the compiler makes one that slows the decoder by 0.7%.
INLINE void mbarrier_wait(local Mbarrier* mbarrier, uint phase) {
  asm volatile("{.reg .pred p;\n.reg .u32 n;\n" POLL_MBARRIER
               " p, [%0], %1;\n@p bra done;\nmov.u32 n, 0;\n"
               "again: add.u32 n, n, 1;\nsetp.eq.u32 p, n, %2;\n@p trap;\n" POLL_MBARRIER
               " p, [%0], %1;\n@!p bra again;\ndone:}" ::LOCAL_ADDRESS(mbarrier),
               "r"(phase), "n"(MOST_POLLS)
               : "memory");
}

// For a warp with a wgmma in flight: the watchdog's way out would make the compiler run those one at a time.
INLINE void mbarrier_wait_unbounded(local Mbarrier* mbarrier, uint phase) {
  asm volatile(
      "{.reg .pred p;\nagain: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n@!p bra again;}" ::LOCAL_ADDRESS(
          mbarrier),
      "r"(phase)
      : "memory");
}

// Brings the bytes into the L2 cache.
INLINE void prefetch_bulk(global const void* from, uint bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

#else

INLINE void mbarrier_init(local Mbarrier* mbarrier, uint arrivals) {}
INLINE bool is_elected(void) { return get_sub_group_local_id() == 0; }
INLINE void mbarrier_arrive_expect_tx(local Mbarrier* mbarrier, uint bytes) {}
INLINE void copy_bulk(local void* to, global const void* from, uint bytes, local Mbarrier* mbarrier) {
  for (uint i = 0; i < bytes / 4; ++i) ((local uint*)to)[i] = ((global const uint*)from)[i];
}
INLINE void copy_bulk_cached(local void* to, global const void* from, uint bytes, local Mbarrier* mbarrier) {
  copy_bulk(to, from, bytes, mbarrier);
}
INLINE void fence_before_bulk_copies(void) {}
INLINE void copy_async_with_line(local uint4* to, global const uint4* from) { *to = *from; }
INLINE void mbarrier_arrive_after_copies(local Mbarrier* mbarrier) {}
INLINE void prefetch_bulk(global const void* from, uint bytes) {}

#endif

// The names of release 0.1.0, for kernels written against it.
typedef Mbarrier Gate;
INLINE void prepare_gate(local Gate* gate, uint arrivals) { mbarrier_init(gate, arrivals); }
INLINE void arrive_expecting(local Gate* gate, uint bytes) { mbarrier_arrive_expect_tx(gate, bytes); }
#if INLINE_PTX
INLINE void arrive(local Gate* gate) { mbarrier_arrive(gate); }
INLINE void await_gate(local Gate* gate, uint parity) { mbarrier_wait(gate, parity); }
#endif
