// y = (x - mean) / sqrt(variance + EPSILON) * gamma + beta over rows of f32. A second pass sums around the first one's
// mean, which gives the variance and what rounding took from that mean, so a large offset costs no precision (the
// corrected two-pass algorithm). A work-group takes one row, in vectors of VECTOR elements and then singly.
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

  floatv squares = sums = 0.0f;
  float square = sum = 0.0f;
  for (long i = item; i < vectors; i += GROUP_SIZE) {
    const floatv centred = VECTOR_AT(x, i) - mean;
    sums += centred, squares += centred * centred;
  }
  for (long i = tail; i < width; i += GROUP_SIZE) sum += x[i] - mean, square += (x[i] - mean) * (x[i] - mean);
  const float rest = group_sum(sum + vector_sum(sums), shared) / width;
  const float variance = group_sum(square + vector_sum(squares), shared) / width - rest * rest;
  const float factor = 1.0f / sqrt(fmax(variance, 0.0f) + EPSILON);

  for (long i = item; i < vectors; i += GROUP_SIZE) {
    vector_store((VECTOR_AT(x, i) - mean - rest) * factor * (HAS_GAMMA ? VECTOR_AT(gamma, i) : 1.0f) +
                     (HAS_BETA ? VECTOR_AT(beta, i) : 0.0f),
                 y + i * VECTOR);
  }
  for (long i = tail; i < width; i += GROUP_SIZE)
    y[i] = (x[i] - mean - rest) * factor * (HAS_GAMMA ? gamma[i] : 1.0f) + (HAS_BETA ? beta[i] : 0.0f);
}
