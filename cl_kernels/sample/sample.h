// What the sampling kernels share. Each is one pass over a row of logits by several work-groups, the last of which
// draws the conclusion and leaves it in `state` for the next pass. Work-groups are numbered (part of the row, draw).
#pragma once
#include "handover.h"
#include "subgroup.h"

// selector::Draw, field for field.
typedef struct {
  uint seed_low, seed_high;
  int vocabulary, row, position, seen_slot, token_slot;
  int random, top_k;
  float inverse_temperature, top_p, penalty;
} Settings;

#define BINS 2048
#define LIST_ROOM 512

// The counts, lowest_kept and has_nan are 0 between tokens.
typedef struct {
  uint lowest_kept;  // Tokens whose key is below this are out.
  uint prefix;       // The bits of the next such threshold that are known so far,
  uint wanted;       // and how much weight is still to be found among the keys that start with them.
  float log_total;   // The logarithm of the summed weights of the kept tokens.
  uint histogram[BINS];
  uint partials[512];  // Two for each work-group.
  uint has_nan, listed;
  uint list[2 * LIST_ROOM];  // Tokens with their logits.
} State;

#define SAMPLE_ARGUMENTS                                                                              \
  global const float *restrict logits, global uchar *seen, global State *state, global uint *counter, \
      global const int *words, int draws_at

// Declares `settings`, and narrows the arguments to this work-group's draw.
#define BEGIN_DRAW                                                                                                \
  const Settings settings = ((global const Settings*)(words + draws_at))[get_group_id(1)];                        \
  logits += (size_t)settings.row * settings.vocabulary, seen += (size_t)settings.seen_slot * settings.vocabulary; \
  state += get_group_id(1), counter += get_group_id(1)

#define FOR_TOKENS(token) for (int token = get_global_id(0); token < settings.vocabulary; token += get_global_size(0))

// The same in runs of 8, so that likely tokens, which lie close together in a vocabulary, go to different work-groups.
#define FOR_SCATTERED_TOKENS(token)                                                                       \
  for (int token = (get_local_id(0) / 8 * get_num_groups(0) + get_group_id(0)) * 8 + get_local_id(0) % 8; \
       token < settings.vocabulary; token += get_global_size(0))

INLINE float penalised(global const float* logits, global const uchar* seen, Settings settings, int token) {
  const float logit = logits[token];
  if (settings.penalty == 1.0f || !seen[token]) return logit;
  return logit > 0.0f ? logit / settings.penalty : logit * settings.penalty;
}

// An unsigned number that is ordered as the value is. NaN comes lowest.
INLINE uint key_of(float value) {
  const uint bits = as_uint(value + 0.0f);
  return isnan(value) ? 0 : bits >> 31 ? ~bits : bits | 0x80000000u;
}
