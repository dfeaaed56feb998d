// What follows a product that oneDNN computed: the bias, the activation or gate, and the residual. Without GATED the
// sums are in y already. A work-item takes up to RUN outputs of one row. Constants: RUN, and those of fc.h.
#include "fc.h"

#ifdef HAS_BIAS
#define BIAS(n) bias[n]
#else
#define BIAS(n) 0.0f
#endif
#ifdef GATED
#define WIDTH (N / 2)
#else
#define WIDTH N
#endif

KERNEL fc_finish(global const float* restrict sums, global const float* restrict bias,
                 global const float* restrict residual, global float* restrict y, int rows) {
  const size_t row = get_global_id(0) / CEIL_DIV(WIDTH, RUN), first = get_global_id(0) % CEIL_DIV(WIDTH, RUN) * RUN;
  if (row >= rows) return;
  for (size_t n = first; n < min(first + RUN, (size_t)WIDTH); ++n) {
#ifdef GATED
    float value = gated((float2)(sums[row * N + 2 * n] + BIAS(2 * n), sums[row * N + 2 * n + 1] + BIAS(2 * n + 1)));
#else
    const float sum = y[row * N + n] + BIAS(n);
    float value = ACTIVATION(sum);
#endif
#ifdef HAS_RESIDUAL
    value += residual[row * WIDTH + n];
#endif
    y[row * WIDTH + n] = value;
  }
}
