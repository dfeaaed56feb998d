// y = (x - mean) / sqrt(variance + EPSILON) * gamma + beta over rows of f32. The variance is summed around the mean, so
// a large offset costs no precision. A work-group takes one row, in vectors of VECTOR elements and then singly.
// Constants: EPSILON, VECTOR, HAS_GAMMA, HAS_BETA.
#include "subgroup.h"
#include "vector.h"

#define VECTOR_AT(p, i) vector_load(p + (i)*VECTOR)

KERNEL layer_norm(global const float* restrict x, global const float* restrict gamma, global const float* restrict beta,
                  global float* restrict y, long width) {
  local float shared[SUBGROUPS];
  const long item = get_local_id(0), vectors = width / VECTOR, tail = vectors * VECTOR + item;
  x += get_group_id(0) * width, y += get_group_id(0) * width;

  floatv sums = 0.0f;
  float sum = 0.0f;
  for (long i = item; i < vectors; i += GROUP_SIZE) sums += VECTOR_AT(x, i);
  for (long i = tail; i < width; i += GROUP_SIZE) sum += x[i];
  const float mean = group_sum(sum + vector_sum(sums), shared) / width;

  sums = 0.0f, sum = 0.0f;
  for (long i = item; i < vectors; i += GROUP_SIZE) sums += (VECTOR_AT(x, i) - mean) * (VECTOR_AT(x, i) - mean);
  for (long i = tail; i < width; i += GROUP_SIZE) sum += (x[i] - mean) * (x[i] - mean);
  const float factor = 1.0f / sqrt(group_sum(sum + vector_sum(sums), shared) / width + EPSILON);

  for (long i = item; i < vectors; i += GROUP_SIZE) {
    vector_store((VECTOR_AT(x, i) - mean) * factor * (HAS_GAMMA ? VECTOR_AT(gamma, i) : 1.0f) +
                     (HAS_BETA ? VECTOR_AT(beta, i) : 0.0f),
                 y + i * VECTOR);
  }
  for (long i = tail; i < width; i += GROUP_SIZE)
    y[i] = (x[i] - mean) * factor * (HAS_GAMMA ? gamma[i] : 1.0f) + (HAS_BETA ? beta[i] : 0.0f);
}
