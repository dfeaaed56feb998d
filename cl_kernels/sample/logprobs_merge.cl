// The second half of logprobs.h, with one work-group for each score. A row with a NaN, or nothing above minus infinity,
// gives NaN.
#include "logprobs.h"

INLINE ulong best_below(global const Part* parts, int part_count, int top, ulong bound) {
  ulong best = 0;
  for (int i = get_local_id(0); i < part_count * top; i += GROUP_SIZE) {
    const ulong rank = parts[i / top].ranks[i % top];
    best = max(best, rank < bound ? rank : 0);
  }
  return best;
}

KERNEL logprobs_merge(LOGPROBS_ARGUMENTS, int part_count, global const int* drawn, global int* output) {
  local float floats[SUBGROUPS];
  local ulong shared[GROUP_SIZE];
  const Score score = ((global const Score*)(words + scores_at))[get_group_id(1)];
  const int item = get_local_id(0);
  logits += (size_t)score.row * vocabulary, parts += get_group_id(1) * part_count, output += score.output_at;

  float highest = -INFINITY, total = 0.0f;
  for (int i = item; i < part_count; i += GROUP_SIZE) highest = fmax(highest, parts[i].highest);
  highest = group_max(highest, floats);
  for (int i = item; i < part_count; i += GROUP_SIZE) total += parts[i].total * exp(below(parts[i].highest, highest));
  total = group_sum(total, floats);
  const float log_total = highest == -INFINITY ? NAN : log(total);
  if (item == 0) {
    const int token = score.token >= 0 ? score.token : drawn[~score.token];
    output[0] = as_int(token >= 0 ? below(logits[token], highest) - log_total : NAN);
  }

  ulong own = ULONG_MAX, best = ULONG_MAX;
  for (int i = 0; i < score.top; ++i) {
    if (own == best) own = best_below(parts, part_count, score.top, best);
    best = best_for_all(own, shared);
    if (item == 0) {
      output[1 + 2 * i] = token_of(best);
      output[2 + 2 * i] = as_int(below(logits[token_of(best)], highest) - log_total);
    }
  }
}
