// Draws a token under a small top-k, top-p and min-p. Ties with the last token kept are kept too.
//
// No token below the k-th highest of the work-groups' tops can be kept, and seldom are many more than k above it. Those
// go on a list, on which the last work-group does the rest. If they do not fit it goes through all tokens, slowly.
// Weights are summed as integers, so the list's order does not matter. Constants: GROUPS, and those of sample_draw.h.
#include "sample_draw.h"

typedef struct {
  Row row;
  Settings settings;
  float top;
  int count;
  // A key and a weight for each, if they fit.
  local const uint2* list;
} Tokens;

INLINE uint2 key_and_weight(Tokens tokens, float logit) {
  const float weight = logit == tokens.top ? 1.0f : exp((logit - tokens.top) * tokens.settings.inverse_temperature);
  return (uint2)(key_of(logit), convert_uint_sat_rte(weight * 0x1p31f));
}

// The number of tokens from key `lowest` up, or their weight.
INLINE ulong measure(Tokens tokens, uint lowest, bool by_weight) {
  ulong sum = 0;
  if (tokens.count <= LIST_ROOM) {
    for (int i = 0; i < tokens.count; ++i) sum += tokens.list[i].x < lowest ? 0 : by_weight ? tokens.list[i].y : 1;
    return sum;
  }
  KEEP_LOOP
  for (int i = 0; i < tokens.settings.vocabulary; ++i) {
    const float logit = adjusted(tokens.row, tokens.settings, i);
    if (key_of(logit) >= lowest) sum += by_weight ? key_and_weight(tokens, logit).y : 1;
  }
  return sum;
}

// The highest key from which the tokens measure `wanted`. It is found a byte at a time, with each item trying one.
INLINE uint threshold(Tokens tokens, ulong wanted, bool by_weight, local uint* shared) {
  uint found = 0;
  KEEP_LOOP
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (get_local_id(0) == 0) *shared = found;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint byte = get_local_id(0); byte < 256; byte += GROUP_SIZE) {
      if (measure(tokens, found | byte << shift, by_weight) >= wanted) atomic_max(shared, found | byte << shift);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    found = *shared;
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  return found;
}

KERNEL sample_shortlist(DRAW_ARGUMENTS) {
  local float tops[GROUPS], floats[SUBGROUPS];
  local uint2 list[LIST_ROOM];
  local ulong shared[GROUP_SIZE];
  local uint word;
  local int flag;
  BEGIN_DRAW;
  const int item = get_local_id(0);
  float top = -INFINITY, bound = -INFINITY;
  for (int i = item; i < GROUPS; i += GROUP_SIZE) top = fmax(top, tops[i] = as_float(state->partials[i]));
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = item; i < GROUPS; i += GROUP_SIZE) {
    int as_high = 0;
    for (int j = 0; j < GROUPS; ++j) as_high += tops[j] >= tops[i];
    if (as_high >= settings.top_k) bound = fmax(bound, tops[i]);
  }
  top = group_max(top, floats), bound = group_max(bound, floats);
  FOR_SCATTERED_TOKENS(token) {
    const float logit = adjusted(row, settings, token);
    if (isnan(logit)) publish(&state->has_nan, 1);
    const uint place = logit >= bound && logit > -INFINITY ? atomic_inc(&state->listed) : LIST_ROOM;
    if (place < LIST_ROOM)
      publish(state->list + 2 * place, token), publish(state->list + 2 * place + 1, as_uint(logit));
  }
  const bool last = arrives_last(counter, GROUPS, &flag);
  if (!last) return;

  const Tokens tokens = {row, settings, top, observe(&state->listed), list};
  // The first item clears that count at the end.
  barrier(CLK_GLOBAL_MEM_FENCE);
  const bool listed = tokens.count <= LIST_ROOM;
  for (int i = item; listed && i < tokens.count; i += GROUP_SIZE)
    list[i] = key_and_weight(tokens, as_float(observe(state->list + 2 * i + 1)));
  uint lowest = threshold(tokens, settings.top_k, false, &word);
  if (settings.top_p < 1.0f) {
    const ulong wanted = convert_ulong_sat(settings.top_p * measure(tokens, lowest, true));
    lowest = max(lowest, threshold(tokens, max(wanted, 1ul), true, &word));
  }
  lowest = max(lowest, min_p_key(settings, top));

  ulong best = 0;
  for (int i = item; i < (listed ? tokens.count : settings.vocabulary); i += GROUP_SIZE) {
    const int token = listed ? observe(state->list + 2 * i) : i;
    const float logit = adjusted(row, settings, token);
    if (key_of(logit) >= lowest) best = max(best, candidate(logit, token, settings));
  }
  best = group_best(best, shared);
  if (item != 0) return;
  announce(best, row, state, settings, drawn);
  publish(&state->listed, 0);
}
