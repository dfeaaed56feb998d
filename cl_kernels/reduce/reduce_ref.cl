// The reference reduction: a work-item takes one output and passes over its elements in order.
#include "reduce.h"

KERNEL reduce_ref(REDUCE_ARGUMENTS) {
  const long i = get_global_id(0);
  if (i >= outer * inner) return;
  x += i / inner * size * inner + i % inner;
  // Summing in blocks keeps a long f32 sum from stalling once it dwarfs its terms.
  Result result = nothing();
  for (long first = 0; first < size; first += 4096) {
    Result block = nothing();
    for (long j = first; j < min(size, first + 4096); ++j) block = append(block, x[j * inner], j);
    result = combine(result, block);
  }
  store_result(values, positions, i, result, divisor);
}
