// The first half of logprobs.h. A work-group takes every so many runs of GROUP_SIZE tokens, or on a CPU one long run.
#include "logprobs.h"

#if GROUP_SIZE == 1
#define RUN CEIL_DIV(vocabulary, (int)get_num_groups(0))
#define FOR_OWN_TOKENS(token) \
  for (int token = get_group_id(0) * RUN, end = min(token + RUN, vocabulary); token < end; ++token)
#else
#define FOR_OWN_TOKENS(token) for (int token = get_global_id(0); token < vocabulary; token += get_global_size(0))
#endif

INLINE ulong best_below(global const float* logits, int vocabulary, ulong bound) {
  ulong best = 0;
  FOR_OWN_TOKENS(token) {
    const ulong rank = rank_of(logits[token], token);
    best = max(best, rank < bound ? rank : 0);
  }
  return best;
}

KERNEL logprobs_parts(LOGPROBS_ARGUMENTS) {
  local float floats[SUBGROUPS];
  local ulong shared[GROUP_SIZE];
  const Score score = ((global const Score*)(words + scores_at))[get_group_id(1)];
  logits += (size_t)score.row * vocabulary;
  global Part* part = parts + get_group_id(1) * get_num_groups(0) + get_group_id(0);

  float highest = -INFINITY, total = 0.0f;
  FOR_OWN_TOKENS(token) highest = fmax(highest, logits[token]);
  highest = group_max(highest, floats);
  FOR_OWN_TOKENS(token) total += exp(below(logits[token], highest));
  total = group_sum(total, floats);
  if (get_local_id(0) == 0) part->highest = highest, part->total = total;

  // Only the item whose token has just been taken looks for another.
  ulong own = ULONG_MAX, best = ULONG_MAX;
  for (int i = 0; i < score.top; ++i) {
    if (own == best) own = best_below(logits, vocabulary, best);
    best = best_for_all(own, shared);
    if (get_local_id(0) == 0) part->ranks[i] = best;
  }
}
