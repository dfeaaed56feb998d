// Each row's position in its text, from the step. A work-item takes a row. Constants: TYPE.
#include "step_runs.h"

KERNEL token_positions(global const int* step, global STORED(TYPE) * positions, int rows) {
  const int row = get_global_id(0);
  if (row < rows) STORE(TYPE, positions, row, step_row(step, row).position);
}
