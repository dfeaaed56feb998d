// RoPE's tables: for each row `factor` times the cosines and the sines of its position times the frequencies, which
// repeat along the row. Constants: TYPE, that of the positions.
#include "common.h"

KERNEL rotation_tables(global const STORED(TYPE) * positions, global const float* frequencies, global float* cosines,
                       global float* sines, float factor, uint frequency_count, uint width, long rows) {
  const uint column = get_global_id(0) % width;
  const long row = get_global_id(0) / width;
  if (row >= rows) return;
  const float angle = frequencies[column % frequency_count] * (float)LOAD(TYPE, positions, row);
  cosines[get_global_id(0)] = factor * cos(angle), sines[get_global_id(0)] = factor * sin(angle);
}
