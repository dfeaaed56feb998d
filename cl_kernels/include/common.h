// What every kernel starts with: its declaration, the element types, and loads and stores that convert them.
//
// The selector defines GROUP_SIZE, TIER and SUBGROUP_SIZE for every kernel. Work-groups are one-dimensional.
#pragma once

#define TIER_PORTABLE 0
#define TIER_SUBGROUPS 1
#define TIER_PTX 2

#ifdef REQUIRE_SUBGROUP_SIZE
#define LANES_ATTRIBUTE __attribute__((intel_reqd_sub_group_size(SUBGROUP_SIZE)))
#elif GROUP_SIZE == 1
// Keeps a CPU's compiler from vectorising across work-items, of which there is only one.
#define LANES_ATTRIBUTE __attribute__((vec_type_hint(float16)))
#else
#define LANES_ATTRIBUTE
#endif

// With PTX_EMULATED, sub-group shuffles stand in for the PTX instructions, so that those kernels run on a CPU.
#if TIER == TIER_PTX && !defined(PTX_EMULATED)
#define INLINE_PTX 1
#else
#define INLINE_PTX 0
#endif

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) LANES_ATTRIBUTE void
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define KEEP_LOOP _Pragma("unroll 1")
#define PASTE_TOKENS(a, b) a##b
#define PASTE(a, b) PASTE_TOKENS(a, b)
#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))

#ifdef PTX_EMULATED
// Intel's CPU runtime lacks this conversion for sub-groups of 32.
INLINE ulong saturated_ulong(float x) { return x >= 0x1p64f ? ULONG_MAX : x > 0.0f ? (ulong)x : 0; }
#define convert_ulong_sat saturated_ulong
#endif

// STORED(f16) is the type behind a pointer to f16 elements; WIDEN and LOAD give, and STORE takes, the type they compute
// in.
#define STORED(type) PASTE(stored_, type)
#define WIDEN(type, stored) PASTE(widen_, type)(stored)
#define LOAD(type, pointer, index) WIDEN(type, (pointer)[index])
#define STORE(type, pointer, index, value) (pointer)[index] = PASTE(narrow_, type)(value)

#define PLAIN_TYPE(name, type)                   \
  typedef type stored_##name;                    \
  INLINE type widen_##name(type x) { return x; } \
  INLINE type narrow_##name(type x) { return x; }

PLAIN_TYPE(u8, uchar)
PLAIN_TYPE(i8, char)
PLAIN_TYPE(u16, ushort)
PLAIN_TYPE(i16, short)
PLAIN_TYPE(u32, uint)
PLAIN_TYPE(i32, int)
PLAIN_TYPE(u64, ulong)
PLAIN_TYPE(i64, long)
PLAIN_TYPE(f32, float)

typedef uchar stored_boolean;
INLINE uchar widen_boolean(uchar x) { return x != 0; }
INLINE uchar narrow_boolean(bool x) { return x; }

typedef ushort stored_f16;
#if INLINE_PTX
INLINE float widen_f16(ushort bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
#else
INLINE float widen_f16(ushort bits) { return vload_half(0, (const half*)&bits); }
#endif
INLINE ushort narrow_f16(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (half*)&bits);
  return bits;
}

// Rounds the bits of an f32 that is not NaN, scalar or vector, to nearest even.
#define ROUND_TO_BF16(bits) (((bits) + 0x7fffu + ((bits) >> 16 & 1u)) >> 16)

typedef ushort stored_bf16;
INLINE float widen_bf16(ushort bits) { return as_float((uint)bits << 16); }
INLINE ushort narrow_bf16(float x) { return isnan(x) ? 0x7fc0 : ROUND_TO_BF16(as_uint(x)); }

// An f8e4m3, which only weights have. The two codes that stand for NaN are read as 480 and -480.
INLINE float widen_e4m3(uint code) { return 256.0f * widen_f16((code & 0x80) << 8 | (code & 0x7f) << 7); }

// The e for which magnitude / 2^e lies in [1, 2), kept where 2^e and 2^-e are both normal numbers.
INLINE int exponent_of(float magnitude) { return clamp((int)(as_uint(magnitude) >> 23) - 127, -100, 126); }
INLINE float power_of_two(int exponent) { return as_float((exponent + 127) << 23); }

// A hint for CPUs. The address need not be valid.
INLINE void prefetch_line(global const uchar* p) {
#if defined(__x86_64__) || defined(__aarch64__)
  __builtin_prefetch((const void*)(size_t)p);
#endif
}
