// Lets the work-group that finishes last combine what the others left, which saves a launch. No group ever waits for
// another, so this cannot hang, and the order of arrival does not reach the result.
#pragma once
#include "common.h"

#if INLINE_PTX
INLINE void publish(global uint* p, uint x) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(p), "r"(x) : "memory");
}
INLINE void publish4(global uint* p, uint4 x) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(p), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
               : "memory");
}
INLINE uint observe(global uint* p) {
  uint x;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(x) : "l"(p));
  return x;
}
INLINE float4 observe_float4(global float* p) {
  float x, y, z, w;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0,%1,%2,%3}, [%4];" : "=f"(x), "=f"(y), "=f"(z), "=f"(w) : "l"(p));
  return (float4)(x, y, z, w);
}
INLINE void device_fence(void) { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
#else
// OpenCL 1.2 orders nothing between work-groups but atomics.
INLINE void publish(global uint* p, uint x) { atomic_xchg(p, x); }
INLINE void publish4(global uint* p, uint4 x) {
  publish(p, x.x), publish(p + 1, x.y), publish(p + 2, x.z), publish(p + 3, x.w);
}
INLINE uint observe(global uint* p) { return atomic_or(p, 0u); }
INLINE float4 observe_float4(global float* p) {
  global uint* words = (global uint*)p;
  return as_float4((uint4)(observe(words), observe(words + 1), observe(words + 2), observe(words + 3)));
}
INLINE void device_fence(void) { mem_fence(CLK_GLOBAL_MEM_FENCE); }
#endif

INLINE void publish_float(global float* p, float x) { publish((global uint*)p, as_uint(x)); }
INLINE float observe_float(global float* p) { return as_float(observe((global uint*)p)); }

// True in all lanes of the last of `groups` work-groups to get here. `counter` starts at 0 and is left at 0.
INLINE bool arrives_last(global uint* counter, uint groups, local int* shared) {
  barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
  if (get_local_id(0) == 0) {
    device_fence();
    *shared = atomic_inc(counter) == groups - 1;
    if (*shared) {
      publish(counter, 0);
      device_fence();
    }
  }
  barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
  return *shared;
}
