// Fills a language model's input_ids and position_ids. `words` has a token and a position for each row; a negative
// token is the complement of a slot in `drawn`, where the last step's sampler has left it. A work-item takes one row.
// Either output may be null.
// Constants: TOKEN_TYPE, POSITION_TYPE.
#include "common.h"

KERNEL step_inputs(global const int* words, global const int* drawn, global STORED(TOKEN_TYPE) * tokens,
                   global STORED(POSITION_TYPE) * positions, int rows_at, int rows) {
  const int row = get_global_id(0);
  if (row >= rows) return;
  const int token = words[rows_at + 2 * row];
  // A draw that failed has no token, and its sequence ends as soon as the host sees that.
  if (tokens) tokens[row] = token >= 0 ? token : max(drawn[~token], 0);
  if (positions) positions[row] = words[rows_at + 2 * row + 1];
}
