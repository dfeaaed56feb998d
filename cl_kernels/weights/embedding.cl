// Gathers rows of a weight matrix in any layout and decompresses them to f32. A row number counts from the end if
// negative, and gives zeros if out of range. Without `indices` it takes the rows in order.
// A work-item takes one element. Constants: N, K, INDEX_TYPE.
#include "weights.h"

KERNEL embedding(global const uchar* restrict weights, global const STORED(INDEX_TYPE) * restrict indices,
                 global float* restrict y, ulong count) {
  const size_t i = get_global_id(0);
  if (i >= count * K) return;
  long n = indices != 0 ? (long)indices[i / K] : (long)(i / K);
  if (n < 0) n += N;
  y[i] = n >= 0 && n < N ? load_weight(weights, n, i % K) : 0.0f;
}
