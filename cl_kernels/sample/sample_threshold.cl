// One digit of a radix search for the lowest key that top-k, or with BY_MASS top-p, keeps. Ties with it are kept too.
//
// The keys that start with the known prefix are counted into a histogram of their next DIGIT_BITS bits, which lie above
// SHIFT. Probabilities count in units of 2^-31, so that the atomic sums are exact and their order does not matter.
#include "sample.h"

#define FIRST_DIGIT (SHIFT + DIGIT_BITS == 32)
#define ITEM_BINS (BINS / GROUP_SIZE)

KERNEL sample_threshold(SAMPLE_ARGUMENTS) {
  local uint histogram[BINS], item_totals[GROUP_SIZE];
  local int flag;
  BEGIN_DRAW;
  // A draw that needs no such search runs through with nothing to count.
  const bool searches = BY_MASS ? settings.top_p < 1.0f : settings.top_k > 0;
  const int item = get_local_id(0);
  const uint prefix = FIRST_DIGIT ? 0 : observe(&state->prefix), lowest = observe(&state->lowest_kept);
  const float log_total = state->log_total;
  for (int i = item; i < BINS; i += GROUP_SIZE) histogram[i] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  FOR_TOKENS(token) {
    if (!searches) break;
    const float logit = adjusted(row, settings, token);
    const uint key = key_of(logit);
    if (key < lowest || (ulong)(key ^ prefix) >> (SHIFT + DIGIT_BITS) != 0) continue;
    const uint weight =
        BY_MASS ? convert_uint_sat_rte(exp(logit * settings.inverse_temperature - log_total) * 0x1p31f) : 1;
    atomic_add(histogram + (key >> SHIFT & ((1 << DIGIT_BITS) - 1)), weight);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = item; i < BINS; i += GROUP_SIZE) {
    if (histogram[i] != 0) atomic_add(state->histogram + i, histogram[i]);
  }
  const bool last = arrives_last(counter, get_num_groups(0), &flag);

  uint total = 0;
  for (int i = item * ITEM_BINS; last && i < (item + 1) * ITEM_BINS; ++i) {
    total += histogram[i] = observe(state->histogram + i);
  }
  for (int i = item * ITEM_BINS; last && i < (item + 1) * ITEM_BINS; ++i) publish(state->histogram + i, 0);
  item_totals[item] = total;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (!last || !searches || item != 0) return;

  uint wanted = !FIRST_DIGIT ? state->wanted : BY_MASS ? max(1u, (uint)(settings.top_p * 0x1p31f)) : settings.top_k;
  int part = GROUP_SIZE - 1;
  for (; part > 0 && item_totals[part] < wanted; --part) wanted -= item_totals[part];
  int bin = (part + 1) * ITEM_BINS - 1;
  for (; bin > 0 && histogram[bin] < wanted; --bin) wanted -= histogram[bin];
  const uint found = prefix | (uint)bin << SHIFT;
  state->wanted = wanted;
  publish(SHIFT == 0 ? &state->lowest_kept : &state->prefix, SHIFT == 0 ? max(lowest, found) : found);
}
