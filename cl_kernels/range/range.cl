// output[i] = start + i * step. Constants: TYPE, NUMBER (float, or ulong so that it wraps).
#include "common.h"

KERNEL range(global STORED(TYPE) * output, NUMBER start, NUMBER step, long count) {
  const long i = get_global_id(0);
  if (i < count) STORE(TYPE, output, i, start + (NUMBER)i * step);
}
