// What the convolution kernels share. Each group of each image is one product of its filters and its windows:
//
//   y[o][position] = ACTIVATION(bias[o] + residual[o][position] + the sum over k of filter(o, k) * pixel(position, k))
//
// x is [images][GROUPS][INPUTS][...] and y [images][GROUPS][OUTPUTS][...]. The filters are
// [GROUPS][OUTPUTS][INPUTS][...], or with TRANSPOSED [GROUPS][INPUTS][OUTPUTS][...]. Further constants: HAS_BIAS,
// HAS_RESIDUAL, and those of window.h.
#pragma once
#include "functions.h"
#include "window.h"

#define TAPS volume(SIZE)
#define TERMS (INPUTS * TAPS)

#define CONVOLUTION_ARGUMENTS                                                                                 \
  global const float *x, global const float *filters, global const float *bias, global const float *residual, \
      global float *y, Extent extent, long products

typedef struct {
  global const float *x, *filters, *bias, *residual;
  global float* y;
  Extent extent;
} Product;

INLINE Product locate_product(size_t index, global const float* x, global const float* filters,
                              global const float* bias, global const float* residual, global float* y, Extent extent) {
  const size_t first = index * OUTPUTS * volume(extent.out), channel = index % GROUPS * OUTPUTS;
  const Product product = {x + index * INPUTS * volume(extent.in),
                           filters + channel * TERMS,
                           bias + channel,
                           residual + first,
                           y + first,
                           extent};
  return product;
}

INLINE float filter(const Product* p, int o, int k) {
  return p->filters[TRANSPOSED ? ((size_t)(k / TAPS) * OUTPUTS + o) * TAPS + k % TAPS : (size_t)o * TERMS + k];
}

INLINE float pixel(const Product* p, int position, int k) {
  const int4 to = place_of(position, p->extent.out), offset = place_of(k % TAPS, SIZE) * DILATION - p->extent.before;
  const int4 from = TRANSPOSED ? (to - offset) / STRIDE : to * STRIDE + offset;
  const bool exists = is_inside(from, p->extent.in) && (!TRANSPOSED || all(from * STRIDE + offset == to));
  return exists ? p->x[(size_t)(k / TAPS) * volume(p->extent.in) + index_of(from, p->extent.in)] : 0.0f;
}

INLINE void finish(const Product* p, int o, int position, float sum) {
  const size_t at = (size_t)o * volume(p->extent.out) + position;
  const float a = sum + (HAS_BIAS ? p->bias[o] : 0.0f) + (HAS_RESIDUAL ? p->residual[at] : 0.0f);
  p->y[at] = ACTIVATION(a);
}
