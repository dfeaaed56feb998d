// Turns the rows of x into fc_xmx's A operand: times gamma, scaled into f16's range, and in fragments of 8 rows and 16
// columns, as [row / 8][K / 16][8][16].
//
// A work-group takes one row. `factors` gets what its sums must be multiplied by.
#include "fc.h"
#include "subgroup.h"

// A row's largest element becomes 2^14 to 2^15.
#define OPERAND_EXPONENT 14

INLINE float4 load_four(global const float* p, int k) { return *(global const float4*)(p + k); }

KERNEL fc_xmx_operand(global const float* restrict x, global const float* restrict gamma,
                      global const int* restrict experts, global half* restrict operand, global float* restrict factors,
                      int rows) {
  local float shared[SUBGROUPS];
  const size_t row = get_group_id(0);
  if (IS_IDLE(row)) return;
  global const float* input = INPUT_ROW(row);
  float largest = 0.0f, squares = 0.0f;
  for (int k = 4 * get_local_id(0); k < K; k += 4 * GROUP_SIZE) {
    const float4 given = load_four(input, k), sizes = fabs(HAS_NORM ? given * load_four(gamma, k) : given);
    squares += dot(given, given);
    largest = fmax(largest, fmax(fmax(sizes.x, sizes.y), fmax(sizes.z, sizes.w)));
  }
  const int exponent = exponent_of(group_max(largest, shared)) - OPERAND_EXPONENT;
  if (HAS_NORM) squares = group_sum(squares, shared);
  if (get_local_id(0) == 0) factors[row] = power_of_two(exponent) * norm_factor(squares);

  for (int k = 4 * get_local_id(0); k < K; k += 4 * GROUP_SIZE) {
    const float4 scaled = load_four(input, k) * (HAS_NORM ? load_four(gamma, k) : 1.0f) * power_of_two(-exponent);
    vstorea_half4_rte(scaled, 0, operand + row / 8 * 8 * K + k / 16 * 128 + row % 8 * 16 + k % 16);
  }
}
