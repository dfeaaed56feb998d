// Copies from global to local memory that one lane starts and no lane carries out (compute capability 9.0). Addresses
// and sizes are multiples of 16 bytes.
#pragma once
#include "common.h"

// Opens once its arrivals, and the bytes that they expect, have come. Its uses take turns at the parities 0 and 1.
typedef ulong Gate;

#if INLINE_PTX

#define LOCAL_ADDRESS(p) "r"((uint)(size_t)(p))

INLINE void prepare_gate(local Gate* gate, uint arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\nfence.proxy.async.shared::cta;" ::LOCAL_ADDRESS(gate),
               "r"(arrivals)
               : "memory");
}

INLINE void arrive(local Gate* gate) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::LOCAL_ADDRESS(gate) : "memory");
}

INLINE void arrive_expecting(local Gate* gate, uint bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::LOCAL_ADDRESS(gate), "r"(bytes) : "memory");
}

// For data that is read once: it is the first to leave the L2 cache.
INLINE void copy_bulk(local void* to, global const void* from, uint bytes, local Gate* gate) {
  ulong policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          LOCAL_ADDRESS(to),
      "l"(from), "r"(bytes), LOCAL_ADDRESS(gate), "l"(policy)
      : "memory");
}

INLINE void await_gate(local Gate* gate, uint parity) {
  uint done;
  do {
    asm volatile("{.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : LOCAL_ADDRESS(gate), "r"(parity)
                 : "memory");
  } while (!done);
}

// Brings the bytes into the L2 cache.
INLINE void prefetch_bulk(global const void* from, uint bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

#else

INLINE void prepare_gate(local Gate* gate, uint arrivals) {}
INLINE void arrive_expecting(local Gate* gate, uint bytes) {}
INLINE void copy_bulk(local void* to, global const void* from, uint bytes, local Gate* gate) {
  for (uint i = 0; i < bytes / 4; ++i) ((local uint*)to)[i] = ((global const uint*)from)[i];
}
INLINE void prefetch_bulk(global const void* from, uint bytes) {}

#endif
