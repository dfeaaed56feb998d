// Lets the work-group that finishes last combine what the others left, which saves a launch. No group ever waits for
// another, so this cannot hang, and the order of arrival does not reach the result.
//
// It needs fences of device scope: PTX's, or with DEVICE_ATOMICS those of OpenCL C 2.0. OpenCL C 1.2 promises none, and
// on AMD Instinct `mem_fence` reaches only the work-group. There the last work-group along HANDOVER_AXIS runs in a
// second launch, after the EARLIER_GROUPS others have ended. Plan::add_with_handover chooses.
#pragma once
#include "common.h"

#ifdef HANDOVER_AXIS
// Each launch sees the grid of both.
#ifdef EARLIER_GROUPS
#define GROUPS_BEFORE(axis) ((axis) == HANDOVER_AXIS ? EARLIER_GROUPS : 0)
#define GROUPS_ELSEWHERE(axis) GROUPS_BEFORE(axis)
#else
#define GROUPS_BEFORE(axis) 0
#define GROUPS_ELSEWHERE(axis) ((axis) == HANDOVER_AXIS)
#endif
#define get_group_id(axis) (get_group_id(axis) + GROUPS_BEFORE(axis))
#define get_num_groups(axis) (get_num_groups(axis) + GROUPS_ELSEWHERE(axis))
#define get_global_id(axis) (get_global_id(axis) + GROUPS_BEFORE(axis) * get_local_size(axis))
#define get_global_size(axis) (get_global_size(axis) + GROUPS_ELSEWHERE(axis) * get_local_size(axis))
#endif

#if INLINE_PTX || defined(SUBGROUPS_BY_SHFL)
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
#ifdef DEVICE_ATOMICS
INLINE void publish(global uint* p, uint x) {
  atomic_store_explicit((volatile global atomic_uint*)p, x, memory_order_relaxed, memory_scope_device);
}
INLINE uint observe(global uint* p) {
  return atomic_load_explicit((volatile global atomic_uint*)p, memory_order_relaxed, memory_scope_device);
}
INLINE void device_fence(void) {
  atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_acq_rel, memory_scope_device);
}
#else
INLINE void publish(global uint* p, uint x) { atomic_xchg(p, x); }
#ifdef HANDOVER_AXIS
INLINE uint observe(global uint* p) { return *(volatile global uint*)p; }
#else
INLINE uint observe(global uint* p) { return atomic_or(p, 0u); }
#endif
INLINE void device_fence(void) { mem_fence(CLK_GLOBAL_MEM_FENCE); }
#endif
INLINE void publish4(global uint* p, uint4 x) {
  publish(p, x.x), publish(p + 1, x.y), publish(p + 2, x.z), publish(p + 3, x.w);
}
INLINE float4 observe_float4(global float* p) {
  global uint* words = (global uint*)p;
  return as_float4((uint4)(observe(words), observe(words + 1), observe(words + 2), observe(words + 3)));
}
#endif

INLINE uint count_up(global uint* counter) {
#ifdef DEVICE_ATOMICS
  return atomic_fetch_add_explicit((volatile global atomic_uint*)counter, 1u, memory_order_relaxed,
                                   memory_scope_device);
#else
  return atomic_inc(counter);
#endif
}

INLINE void publish_float(global float* p, float x) { publish((global uint*)p, as_uint(x)); }
INLINE float observe_float(global float* p) { return as_float(observe((global uint*)p)); }

// True in all lanes of the last of `groups` work-groups to get here. `counter` starts at 0 and is left at 0.
INLINE bool arrives_last(global uint* counter, uint groups, local int* shared) {
  barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
  if (get_local_id(0) == 0) {
    device_fence();
    *shared = count_up(counter) == groups - 1;
    if (*shared) {
      publish(counter, 0);
      device_fence();
    }
  }
  barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
  return *shared;
}
