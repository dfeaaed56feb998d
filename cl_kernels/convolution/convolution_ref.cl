// The reference convolution. A work-item sums one output. Constants: those of convolution.h.
#include "convolution.h"

KERNEL convolution_ref(CONVOLUTION_ARGUMENTS) {
  const size_t channel = get_global_id(0) / volume(extent.out);
  const int position = get_global_id(0) % volume(extent.out), o = channel % OUTPUTS;
  if (channel >= products * OUTPUTS) return;
  const Product product = locate_product(channel / OUTPUTS, x, filters, bias, residual, y, extent);
  float sum = 0.0f;
  for (int k = 0; k < TERMS; ++k) sum += filter(&product, o, k) * pixel(&product, position, k);
  finish(&product, o, position, sum);
}
