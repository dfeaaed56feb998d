// output[batch][outer][pick][inner] = data[batch][outer][indices[batch][pick]][inner]. An index counts from the end if
// negative, and gives zeros if out of range. A work-item copies up to RUN elements. Constants: ELEMENT, INDEX_TYPE,
// RUN.
#include "common.h"

KERNEL gather(global const ELEMENT* restrict data, global const STORED(INDEX_TYPE) * restrict indices,
              global ELEMENT* restrict output, long batches, long outer, long size, long picks, long inner) {
  const long runs = CEIL_DIV(inner, RUN), row = get_global_id(0) / runs, first = get_global_id(0) % runs * RUN;
  const long slab = row / picks;
  if (slab >= batches * outer) return;
  long index = indices[slab / outer * picks + row % picks];
  if (index < 0) index += size;
  const bool valid = index >= 0 && index < size;
  for (long i = first; i < min(first + RUN, inner); ++i) {
    output[row * inner + i] = valid ? data[(slab * size + index) * inner + i] : 0;
  }
}
