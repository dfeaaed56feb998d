// The delta rule token by token, without its norm, which delta_rule_norm.cl adds. A work-item takes one column of one
// head's state through the runs of its lane. Constants: those of delta_rule.h.
#include "delta_rule.h"

KERNEL delta_rule_ref(DELTA_RULE_ARGUMENTS) {
  const int head = get_global_id(0) / VALUE_DIM, column = get_global_id(0) % VALUE_DIM;
  if (head >= HEADS) return;
  for (int index = first_run(step, kinds) + get_group_id(1); index < end_of_runs(step, kinds);
       index += get_num_groups(1)) {
    const Run run = run_at(step, index);
    float state[KEY_DIM];
    for (int i = 0; i < KEY_DIM; ++i)
      state[i] = run.from == NO_SLOT ? 0.0f : STATE_IN(run.from)[i * VALUE_DIM + column];
    for (int number = 0; number < run.rows; ++number) {
      const int row = row_of(run, number), to = step_row(step, row).to;
      global const float *query = HEAD_OF(q, row), *key = HEAD_OF(k, row);
      const float decay = DECAY_OF(row);
      float query_squares = 0.0f, key_squares = 0.0f, recalled = 0.0f, result = 0.0f;
      for (int i = 0; i < KEY_DIM; ++i) {
        query_squares += query[i] * query[i];
        key_squares += key[i] * key[i];
        recalled += (state[i] *= decay) * key[i];
      }
      const float unit = inverse_length(key_squares);
      const float update = unit * STRENGTH_OF(row) * (HEAD_OF(v, row)[column] - unit * recalled);
      for (int i = 0; i < KEY_DIM; ++i) result += (state[i] += key[i] * update) * query[i];
      OUTPUT_OF(row)[column] = result * inverse_length(query_squares) * QUERY_SCALE;
      for (int i = 0; i < KEY_DIM && to != NO_SLOT; ++i) STATE_IN(to)[i * VALUE_DIM + column] = state[i];
    }
  }
}
