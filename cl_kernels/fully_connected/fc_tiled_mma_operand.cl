// Turns the rows of x into fc_tiled_mma's B operand: times gamma, scaled into f16's range, and in fragment order.
//
// A work-group takes one row. The operand is [row / 8][block][half block][lane] of 16 bytes: two steps of one lane.
// `factors` gets what each row's sums must be multiplied by. Rows past the end repeat the last.
#include "fc_mma.h"

KERNEL fc_tiled_mma_operand(global const float* restrict x, global const float* restrict gamma,
                            global const int* restrict experts, global uint4* restrict operand,
                            global float* restrict factors, int rows) {
  local float shared[SUBGROUPS];
  const size_t row = get_group_id(0);
  if (IS_IDLE(row)) return;
  global const float* input = INPUT_ROW(row);
  float largest = 0.0f, squares = 0.0f;
  for (int k = 4 * get_local_id(0); k < K; k += 4 * GROUP_SIZE) {
    const float4 v = load_four(input, k);
    squares += dot(v, v);
    largest = fmax(largest, largest_magnitude(HAS_NORM ? v * load_four(gamma, k) : v));
  }
  const int exponent = exponent_of(group_max(largest, shared)) - OPERAND_EXPONENT;
  if (HAS_NORM) squares = group_sum(squares, shared);
  if (get_local_id(0) == 0) factors[row] = power_of_two(exponent) * norm_factor(squares);

  for (int i = get_local_id(0); i < 8 * BLOCKS; i += GROUP_SIZE) {
    uint2 steps[2];
    UNROLL
    for (int step = 0; step < 2; ++step) {
      const int k = i / 4 * 32 + 16 * step + i % 4 * 4;
      const float4 v = load_four(input, k) * (HAS_NORM ? load_four(gamma, k) : 1.0f) * power_of_two(-exponent);
      steps[step] = (uint2)(pack_half2(v.x, v.z), pack_half2(v.y, v.w));
    }
    operand[(row / 8 * 2 * BLOCKS + i / 4) * 32 + row % 8 * 4 + i % 4] = (uint4)(steps[0], steps[1]);
  }
}
