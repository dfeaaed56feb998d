// Chooses the next token among those kept.
#include "sample_draw.h"

KERNEL sample_pick(DRAW_ARGUMENTS) {
  local ulong shared[GROUP_SIZE];
  local int flag;
  BEGIN_DRAW;
  const uint lowest = observe(&state->lowest_kept);
  ulong best = 0;
  FOR_TOKENS(token) {
    const float logit = adjusted(row, settings, token);
    if (isnan(logit)) publish(&state->has_nan, 1);
    if (key_of(logit) >= lowest) best = max(best, candidate(logit, token, settings));
  }
  best = group_best(best, shared);
  if (get_local_id(0) == 0) {
    publish(state->partials + 2 * get_group_id(0), best >> 32);
    publish(state->partials + 2 * get_group_id(0) + 1, best);
  }
  const bool last = arrives_last(counter, get_num_groups(0), &flag);

  for (int i = get_local_id(0); last && i < get_num_groups(0); i += GROUP_SIZE) {
    best = max(best, upsample(observe(state->partials + 2 * i), observe(state->partials + 2 * i + 1)));
  }
  best = group_best(best, shared);
  if (!last || get_local_id(0) != 0) return;
  announce(best, row, state, settings, drawn);
  publish(&state->lowest_kept, 0);
}
