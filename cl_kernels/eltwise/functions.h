// Elementwise functions that need more than one expression. All stay finite for large finite arguments.
#pragma once
#include "common.h"

// OpenCL lets a quotient be 2.5 ulp off and a root 3, and GPUs use that: on Arc 7 / 7 is below 1, and its floor 0. A
// step of Newton's method makes every result exact that f32 can hold.
INLINE float refined_quotient(float a, float b, float guess) {
  const float step = fma(-guess, b, a) / b;
  return isfinite(step) && step != 0.0f ? guess + step : guess;
}
INLINE float refined_root(float a, float guess) {
  const float step = 0.5f * fma(-guess, guess, a) / guess;
  return isfinite(step) && step != 0.0f ? guess + step : guess;
}

#if defined(__x86_64__) || defined(__aarch64__)

// A CPU runtime's exp and erf are calls that keep a loop from becoming vectors. These are plain arithmetic.
INLINE float exponential(float x) {
  const float bounded = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  const float shifted = bounded * M_LOG2E_F + 0x1.8p23f, n = shifted - 0x1.8p23f;
  const float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  const float series =
      1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 +
                                          r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)))))));
  return x < -87.0f ? 0.0f : x > 88.0f ? INFINITY : series * as_float((as_uint(shifted) + 127u) << 23);
}

// Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
INLINE float normal_distribution(float x) {
  const float t = 1.0f / (1.0f + 0.3275911f * M_SQRT1_2_F * (x < 0.0f ? -x : x));
  const float tail = 0.5f * exponential(-0.5f * x * x) * t *
                     (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return x < 0.0f ? tail : 1.0f - tail;
}

INLINE float quotient(float a, float b) { return a / b; }
INLINE float square_root(float a) { return sqrt(a); }
INLINE float reciprocal(float x) { return 1.0f / x; }

#else
INLINE float quotient(float a, float b) { return refined_quotient(a, b, a / b); }
INLINE float square_root(float a) { return refined_root(a, sqrt(a)); }

#if INLINE_PTX && defined(QUICK_FUNCTIONS)

// For results that have passed through f16 anyway. These two are one instruction each, and right to about 2 ulp.
INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float two_to_the(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float exponential(float x) { return two_to_the(x * M_LOG2E_F); }

// A minimax fit of the tail's logarithm. The result is within 1e-6, and so is x times it.
INLINE float normal_distribution(float x) {
  const float a = fabs(x);
  const float tail =
      two_to_the(-1.0f + a * (-1.15107024f +
                              a * (-0.45936811f + a * (-0.0523881912f + a * (7.30075454e-3f - a * 5.0288526e-4f)))));
  return x < 0.0f ? tail : 1.0f - tail;
}

#else
INLINE float reciprocal(float x) { return 1.0f / x; }
INLINE float exponential(float x) { return exp(x); }
INLINE float normal_distribution(float x) { return 0.5f * (1.0f + erf(x * M_SQRT1_2_F)); }
#endif
#endif

// Readies a gate and its up for activation(gate) * up, as GateClamp in fully_connected.hpp describes. A NaN stays.
INLINE float2 clamp_gate(float2 sums, float limit, float slope, float offset) {
  const float gate = sums.x > limit ? limit : sums.x, up = sums.y > limit ? limit : sums.y < -limit ? -limit : sums.y;
  return (float2)(slope * gate, (up + offset) * (1.0f / slope));
}

INLINE float logistic(float x) { return reciprocal(1.0f + exponential(-x)); }
INLINE float softplus(float x) { return (x > 0.0f ? x : 0.0f) + log1p(exp(-fabs(x))); }
INLINE float gelu_erf(float x) { return x * normal_distribution(x); }
INLINE float gelu_tanh(float x) { return x * logistic(1.5957691216057308f * x * (1.0f + 0.044715f * x * x)); }
INLINE float hard_sigmoid(float x) { return x < -3.0f ? 0.0f : x > 3.0f ? 1.0f : (x + 3.0f) / 6.0f; }
INLINE float float_power(float a, float b) { return b == 2.0f ? a * a : pow(a, b); }

INLINE float float_floor_mod(float a, float b) {
  const float rest = fmod(a, b);
  return rest != 0.0f && (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
}

// These take the bits of signed and unsigned integers alike. Dividing by 0, or the lowest value by -1, would trap on a
// CPU.
INLINE ulong integer_divide(ulong a, ulong b, bool is_signed) {
  if (b == 0) return 0;
  return !is_signed ? a / b : (long)b == -1 ? 0 - a : (long)a / (long)b;
}

INLINE ulong integer_mod(ulong a, ulong b, bool is_signed) {
  return b == 0 ? 0 : a - integer_divide(a, b, is_signed) * b;
}
INLINE bool rounds_up(ulong a, ulong b, bool is_signed) {
  return is_signed && (long)(a ^ b) < 0 && integer_mod(a, b, true) != 0;
}

INLINE ulong integer_power(ulong a, ulong b, bool is_signed) {
  if (is_signed && (long)b < 0 && a != 1 && (long)a != -1) return 0;
  ulong result = 1;
  for (; b != 0; b >>= 1, a *= a) result *= b & 1 ? a : 1;
  return result;
}

// For a > 0. An f32 root has too few digits; a step of Newton's method from it gives the whole part, or one more.
INLINE ulong nearest_root(ulong a) {
  const ulong guess = sqrt((float)a) + 1.0f;
  ulong root = (guess + a / guess) / 2;
  if (root > a / root) --root;
  return root + (a - root * root > root ? 1 : 0);
}

// It saturates at the top, and below 0 it wraps as the narrower unsigned types do.
INLINE ulong float_to_u64(float x) { return x < 0.0f ? (ulong)convert_long_sat(x) : convert_ulong_sat(x); }
