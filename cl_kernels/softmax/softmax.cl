// Softmax over the middle axis of f32 [outer][size][inner]. A work-group takes one line along that axis, in vectors
// of VECTOR elements (1 unless inner is 1).
#include "subgroup.h"
#include "vector.h"

#if VECTOR == 1
#define LOAD_LINE(i) x[(i)*inner]
#define STORE_LINE(value, i) y[(i)*inner] = value
#else
#define LOAD_LINE(i) VECTOR_OF(vload)(i, x)
#define STORE_LINE(value, i) VECTOR_OF(vstore)(value, i, y)
#endif

KERNEL softmax(global const float* x, global float* y, long size, long inner) {
  local float shared[SUBGROUPS];
  const long first = get_group_id(0) / inner * size * inner + get_group_id(0) % inner;
  const long item = get_local_id(0), vectors = size / VECTOR, tail = vectors * VECTOR + item;
  x += first, y += first;

  floatv largest = -INFINITY;
  for (long i = item; i < vectors; i += GROUP_SIZE) largest = fmax(largest, LOAD_LINE(i));
  for (long i = tail; i < size; i += GROUP_SIZE) largest = fmax(largest, x[i]);
  const float top = group_max(vector_max(largest), shared);

  floatv sums = 0.0f;
  float sum = 0.0f;
  for (long i = item; i < vectors; i += GROUP_SIZE) {
    const floatv weight = exp(LOAD_LINE(i) - top);
    STORE_LINE(weight, i);
    sums += weight;
  }
  for (long i = tail; i < size; i += GROUP_SIZE) sum += y[i] = exp(x[i] - top);
  const float factor = 1.0f / group_sum(sum + vector_sum(sums), shared);

  x = y;
  for (long i = item; i < vectors; i += GROUP_SIZE) STORE_LINE(LOAD_LINE(i) * factor, i);
  for (long i = tail; i < size; i += GROUP_SIZE) y[i] *= factor;
}
