// The tensor-core instructions of the ptx tier. A uint here holds two f16, the first in its low half.
//
// With g = lane / 4 and t = lane % 4, a lane holds of the product C[16][8] += A[16][16] * B[16][8]:
//   a = A[g][2t, 2t+1], A[g+8][2t, 2t+1], A[g][2t+8, 2t+9], A[g+8][2t+8, 2t+9]
//   b = B[2t, 2t+1][g], B[2t+8, 2t+9][g]
//   c = C[g][2t], C[g][2t+1], C[g+8][2t], C[g+8][2t+1]
#pragma once
#include "subgroup.h"

#if INLINE_PTX

INLINE uint pack_half2(float low, float high) {
  uint bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

INLINE uint warp_largest_uint(uint x) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(x));
  return x;
}

INLINE int warp_sum(int x) {
  asm volatile("redux.sync.add.s32 %0, %0, 0xffffffff;" : "+r"(x));
  return x;
}

INLINE bool warp_any(bool holds) {
  uint any = holds;
  asm volatile("{.reg .pred p;\nsetp.ne.u32 p, %0, 0;\nvote.sync.any.pred p, p, 0xffffffff;\nselp.u32 %0, 1, 0, p;}"
               : "+r"(any));
  return any;
}

INLINE uint half2_fma(uint a, uint b, uint c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

INLINE uint half2_multiply(uint a, uint b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE uint and_xor(uint a, uint mask, uint flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(mask), "r"(flip));
  return a;
}

// Each hexadecimal digit of `choice` names a byte of the result: 0 to 3 are a's, 4 to 7 are b's.
INLINE uint permute_bytes(uint a, uint b, uint choice) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(choice));
  return a;
}

INLINE float4 mma(uint4 a, uint2 b, float4 c) {
  float c0 = c.x, c1 = c.y, c2 = c.z, c3 = c.w;
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  return (float4)(c0, c1, c2, c3);
}

// The same with four bytes in place of two f16: A's are unsigned, B's signed.
INLINE int4 mma_bytes(uint4 a, uint2 b, int4 c) {
  int c0 = c.x, c1 = c.y, c2 = c.z, c3 = c.w;
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c0), "+r"(c1), "+r"(c2), "+r"(c3)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  return (int4)(c0, c1, c2, c3);
}

// Transposes an 8 x 8 matrix of 16-bit elements of which a lane holds [g][2t, 2t+1].
INLINE uint transpose_8x8(uint a) {
  uint result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(a));
  return result;
}

// For data that is read once: it does not displace the activations from the L1 cache.
INLINE uint4 stream16(global const uchar* p) {
  uint x, y, z, w;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
               : "l"(p));
  return (uint4)(x, y, z, w);
}

INLINE void copy_async(local uint4* to, global const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((uint)(size_t)to), "l"(from) : "memory");
}
INLINE void close_copy_batch(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }
#define WAIT_FOR_COPIES(batches_left) asm volatile("cp.async.wait_group %0;" ::"n"(batches_left) : "memory")

#else

// Inlined, these take a CPU's compiler minutes.
#define EMULATED static __attribute__((noinline))

INLINE float2 unpack_half2(uint bits) { return vload_half2(0, (const half*)&bits); }

EMULATED uint pack_half2(float low, float high) {
  uint bits;
  vstore_half2_rte((float2)(low, high), 0, (half*)&bits);
  return bits;
}

EMULATED uint half2_fma(uint a, uint b, uint c) {
  const float2 result = fma(unpack_half2(a), unpack_half2(b), unpack_half2(c));
  return pack_half2(result.x, result.y);
}

INLINE uint warp_largest_uint(uint x) { return sub_group_reduce_max(x); }
INLINE int warp_sum(int x) { return sub_group_reduce_add(x); }
INLINE bool warp_any(bool holds) { return sub_group_any(holds); }
INLINE uint half2_multiply(uint a, uint b) { return half2_fma(a, b, 0); }
INLINE uint and_xor(uint a, uint mask, uint flip) { return (a & mask) ^ flip; }

INLINE uint permute_bytes(uint a, uint b, uint choice) {
  const ulong4 bytes = (ulong4)upsample(b, a) >> 8 * convert_ulong4((uint4)choice >> (uint4)(0, 4, 8, 12) & 7);
  return as_uint(convert_uchar4(bytes & 255));
}

INLINE int dot_bytes(uint a, uint b) {
  const int4 products = convert_int4(as_uchar4(a)) * convert_int4(as_char4(b));
  return products.x + products.y + products.z + products.w;
}

EMULATED int4 mma_bytes(uint4 a, uint2 b, int4 c) {
  const int g = subgroup_lane() / 4, t = subgroup_lane() % 4;
  for (int i = 0; i < 4; ++i) {
    const uint4 rows = intel_sub_group_shuffle(a, 4 * g + i);
    const uint2 even = intel_sub_group_shuffle(b, 8 * t + i), odd = intel_sub_group_shuffle(b, 8 * t + 4 + i);
    c += (int4)(dot_bytes(rows.x, even.x), dot_bytes(rows.x, odd.x), dot_bytes(rows.y, even.x),
                dot_bytes(rows.y, odd.x));
    c += (int4)(dot_bytes(rows.z, even.y), dot_bytes(rows.z, odd.y), dot_bytes(rows.w, even.y),
                dot_bytes(rows.w, odd.y));
  }
  return c;
}

EMULATED float4 mma(uint4 a, uint2 b, float4 c) {
  const int g = subgroup_lane() / 4, t = subgroup_lane() % 4;
  const float4 upper = (float4)(unpack_half2(a.x), unpack_half2(a.z));
  const float4 lower = (float4)(unpack_half2(a.y), unpack_half2(a.w));
  const float4 column = (float4)(unpack_half2(b.x), unpack_half2(b.y));
  for (int i = 0; i < 4; ++i) {
    const float4 u = intel_sub_group_shuffle(upper, 4 * g + i), l = intel_sub_group_shuffle(lower, 4 * g + i);
    const float4 even = intel_sub_group_shuffle(column, 8 * t + i),
                 odd = intel_sub_group_shuffle(column, 8 * t + 4 + i);
    c += (float4)(dot(u, even), dot(u, odd), dot(l, even), dot(l, odd));
  }
  return c;
}

INLINE uint transpose_8x8(uint a) {
  const int g = subgroup_lane() / 4, t = subgroup_lane() % 4;
  const uint even = intel_sub_group_shuffle(a, 8 * t + g / 2), odd = intel_sub_group_shuffle(a, 8 * t + 4 + g / 2);
  return permute_bytes(even, odd, g % 2 == 0 ? 0x5410 : 0x7632);
}

INLINE uint4 stream16(global const uchar* p) { return *(global const uint4*)p; }
INLINE void copy_async(local uint4* to, global const uint4* from) { *to = *from; }
INLINE void close_copy_batch(void) {}
#define WAIT_FOR_COPIES(batches_left)

#endif

INLINE uint low_halves(uint a, uint b) { return permute_bytes(a, b, 0x5410); }
INLINE uint high_halves(uint a, uint b) { return permute_bytes(a, b, 0x7632); }

// The warp's largest, of values that are not negative.
INLINE float warp_largest(float x) { return as_float(warp_largest_uint(as_uint(x))); }
