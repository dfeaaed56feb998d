// Lanes that work together. On the portable tier a sub-group is one lane, so a kernel written on these runs anywhere.
// Every lane of the sub-group (for group_*, of the work-group) must make the same calls.
#pragma once
#include "common.h"

// With inline PTX, a kernel may set its last warp aside for other work.
#ifndef WORKERS
#define WORKERS GROUP_SIZE
#endif
#define SUBGROUPS (WORKERS / SUBGROUP_SIZE)

INLINE void workers_barrier(void) {
#if WORKERS == GROUP_SIZE
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
#else
  asm volatile("bar.sync 1, %0;" ::"n"(WORKERS) : "memory");
#endif
}

#if TIER == TIER_PORTABLE

INLINE int subgroup_lane(void) { return 0; }
INLINE int subgroup_index(void) { return get_local_id(0); }
INLINE float subgroup_sum(float x) { return x; }
INLINE float subgroup_max(float x) { return x; }
INLINE uint subgroup_get(uint x, int lane) { return x; }

#elif INLINE_PTX

INLINE int subgroup_lane(void) { return get_local_id(0) & 31; }
INLINE int subgroup_index(void) { return get_local_id(0) >> 5; }
INLINE float subgroup_xor(float x, int mask) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+f"(x) : "r"(mask));
  return x;
}
INLINE uint subgroup_get(uint x, int lane) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(x) : "r"(lane));
  return x;
}
INLINE float subgroup_sum(float x) {
  UNROLL
  for (int mask = 16; mask > 0; mask /= 2) x += subgroup_xor(x, mask);
  return x;
}
INLINE float subgroup_max(float x) {
  UNROLL
  for (int mask = 16; mask > 0; mask /= 2) x = fmax(x, subgroup_xor(x, mask));
  return x;
}
INLINE void subgroup_barrier(void) { asm volatile("bar.warp.sync 0xffffffff;" ::: "memory"); }

#else

#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif

INLINE int subgroup_lane(void) { return get_sub_group_local_id(); }
INLINE int subgroup_index(void) { return get_sub_group_id(); }
INLINE float subgroup_sum(float x) { return sub_group_reduce_add(x); }
INLINE float subgroup_max(float x) { return sub_group_reduce_max(x); }
INLINE uint subgroup_get(uint x, int lane) { return sub_group_broadcast(x, lane); }
INLINE void subgroup_barrier(void) { sub_group_barrier(CLK_LOCAL_MEM_FENCE); }

#ifdef HAS_BLOCK_READS
INLINE float subgroup_xor(float x, int mask) { return intel_sub_group_shuffle_xor(x, mask); }

// Element i of lane l is p[i * SUBGROUP_SIZE + l]. `p` is the same in all lanes and aligned to 4 bytes.
INLINE uint block_read(global const uint* p) { return intel_sub_group_block_read(p); }
INLINE ushort block_read_ushort(global const ushort* p) { return intel_sub_group_block_read_us(p); }
INLINE uchar block_read_uchar(global const uchar* p) { return intel_sub_group_block_read_uc(p); }
INLINE uint8 block_read8(global const uint* p) { return intel_sub_group_block_read8(p); }
INLINE ushort8 block_read8_ushort(global const ushort* p) { return intel_sub_group_block_read_us8(p); }
INLINE uchar8 block_read8_uchar(global const uchar* p) { return intel_sub_group_block_read_uc8(p); }
#endif

#endif

INLINE float subgroup_get_float(float x, int lane) { return as_float(subgroup_get(as_uint(x), lane)); }

// `shared` holds SUBGROUPS floats and may be reused at once. All lanes get the same bits.
#define GROUP_REDUCTION(name, within_subgroup, identity, combine)                 \
  INLINE float name(float x, local float* shared) {                               \
    x = within_subgroup(x);                                                       \
    if (SUBGROUPS == 1) return x;                                                 \
    if (subgroup_lane() == 0) shared[subgroup_index()] = x;                       \
    barrier(CLK_LOCAL_MEM_FENCE);                                                 \
    x = identity;                                                                 \
    for (int i = subgroup_lane(); i < SUBGROUPS; i += SUBGROUP_SIZE) x = combine; \
    barrier(CLK_LOCAL_MEM_FENCE);                                                 \
    return within_subgroup(x);                                                    \
  }

GROUP_REDUCTION(group_sum, subgroup_sum, 0.0f, x + shared[i])
GROUP_REDUCTION(group_max, subgroup_max, -INFINITY, fmax(x, shared[i]))
