// The reference fully connected kernel: any layout, any number of rows. A work-item sums two neighbouring outputs.
#include "fc.h"

KERNEL fc_ref(FC_ARGUMENTS) {
  const size_t row = get_global_id(0) / CEIL_DIV(N, 2);
  const int n = get_global_id(0) % CEIL_DIV(N, 2) * 2;
  if (row >= rows) return;
  global const float* input = INPUT_ROW(row);
  const size_t first = FIRST_WEIGHT_ROW(row);
  float2 sums = 0.0f;
  float squares = 0.0f;
  for (int k = 0; k < K; ++k) {
    const float2 w = (float2)(load_weight(weights, first + n, k), load_weight(weights, first + min(n + 1, N - 1), k));
    sums += input[k] * GAMMA(k) * w;
    squares += input[k] * input[k];
  }
  FINISH_PAIR(row, n, sums * norm_factor(squares));
}
