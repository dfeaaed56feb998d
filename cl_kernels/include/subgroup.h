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

#elif INLINE_PTX || defined(SUBGROUPS_BY_SHFL)

// A sub-group is a warp, or half of one. These are the operands for its width and its lanes, the latter perhaps in %2.
#if SUBGROUP_SIZE == 32
#define OWN_LANES 0xffffffffu
#define SHFL_OPERANDS "31, 0xffffffff;"
#define AND_OWN_LANES
#else
#define OWN_LANES (0xffffu << (get_local_id(0) & 16))
#define SHFL_OPERANDS "0x101f, %2;"
#define AND_OWN_LANES , "r"(OWN_LANES)
#endif

INLINE int subgroup_lane(void) { return get_local_id(0) % SUBGROUP_SIZE; }
INLINE int subgroup_index(void) { return get_local_id(0) / SUBGROUP_SIZE; }
INLINE float subgroup_xor(float x, int mask) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, %1, " SHFL_OPERANDS : "+f"(x) : "r"(mask)AND_OWN_LANES);
  return x;
}
INLINE uint subgroup_get(uint x, int lane) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, " SHFL_OPERANDS : "+r"(x) : "r"(lane)AND_OWN_LANES);
  return x;
}
INLINE float subgroup_shuffle(float x, int lane) { return as_float(subgroup_get(as_uint(x), lane)); }
INLINE float cluster_get(float x, int lane, int lanes) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, %2, %3;"
               : "+f"(x)
               : "r"(lane), "r"((32 - lanes) << 8 | 31), "r"(OWN_LANES));
  return x;
}
INLINE float subgroup_sum(float x) {
  UNROLL
  for (int mask = SUBGROUP_SIZE / 2; mask > 0; mask /= 2) x += subgroup_xor(x, mask);
  return x;
}
INLINE float subgroup_max(float x) {
  UNROLL
  for (int mask = SUBGROUP_SIZE / 2; mask > 0; mask /= 2) x = fmax(x, subgroup_xor(x, mask));
  return x;
}
#if SUBGROUP_SIZE == 32
INLINE void subgroup_barrier(void) { asm volatile("bar.warp.sync 0xffffffff;" ::: "memory"); }
#else
INLINE void subgroup_barrier(void) { asm volatile("bar.warp.sync %0;" ::"r"(OWN_LANES) : "memory"); }
#endif

// NVIDIA's GPUs merge the lanes' loads by themselves.
#define BLOCK_READS(type, one, eight)                                                                          \
  INLINE type one(global const type* p) { return p[subgroup_lane()]; }                                         \
  INLINE type##8 eight(global const type* p) {                                                                 \
    p += subgroup_lane();                                                                                      \
    return (type##8)(p[0], p[SUBGROUP_SIZE], p[2 * SUBGROUP_SIZE], p[3 * SUBGROUP_SIZE], p[4 * SUBGROUP_SIZE], \
                     p[5 * SUBGROUP_SIZE], p[6 * SUBGROUP_SIZE], p[7 * SUBGROUP_SIZE]);                        \
  }
BLOCK_READS(uint, block_read, block_read8)
BLOCK_READS(ushort, block_read_ushort, block_read8_ushort)
BLOCK_READS(uchar, block_read_uchar, block_read8_uchar)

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
// Unlike subgroup_get, it lets each lane name another.
INLINE float subgroup_shuffle(float x, int lane) { return intel_sub_group_shuffle(x, lane); }
// subgroup_get within each cluster of so many neighbouring lanes.
INLINE float cluster_get(float x, int lane, int lanes) {
  return lanes == SUBGROUP_SIZE ? sub_group_broadcast(x, lane)
                                : subgroup_shuffle(x, subgroup_lane() / lanes * lanes + lane);
}

// Element i of lane l is p[i * SUBGROUP_SIZE + l]. `p` is the same in all lanes and aligned to 4 bytes.
INLINE uint block_read(global const uint* p) { return intel_sub_group_block_read(p); }
INLINE ushort block_read_ushort(global const ushort* p) { return intel_sub_group_block_read_us(p); }
INLINE uchar block_read_uchar(global const uchar* p) { return intel_sub_group_block_read_uc(p); }
INLINE uint8 block_read8(global const uint* p) { return intel_sub_group_block_read8(p); }
INLINE ushort8 block_read8_ushort(global const ushort* p) { return intel_sub_group_block_read_us8(p); }
INLINE uchar8 block_read8_uchar(global const uchar* p) { return intel_sub_group_block_read_uc8(p); }
#endif

#endif

// Tells a compiler with scalar registers that all lanes have the same index, and so the same addresses that follow from
// it.
INLINE int uniform_subgroup_index(void) { return SUBGROUPS == 1 ? 0 : subgroup_get(subgroup_index(), 0); }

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
