// What the sampling kernels share. Each is one pass over a row of logits by several work-groups, the last of which
// draws the conclusion and leaves it in `state` for the next pass. Work-groups are numbered (part of the row, draw).
#pragma once
#include "handover.h"
#include "ranking.h"
#include "subgroup.h"

// selector::Draw, field for field.
typedef struct {
  uint seed_low, seed_high;
  int vocabulary, row, position, seen_slot, token_slot;
  int random, top_k;
  float inverse_temperature, top_p, penalty;
  float min_p_gap, presence_penalty, frequency_penalty;
  int offset_slot, mask_at, bans_stops, after;
} Settings;

// The bits of `seen`: selector::Seen.
#define IN_TEXT 1
#define IN_ANSWER 2
#define IS_STOP 4

// One draw's logits, and what adjusts them.
typedef struct {
  global const float* logits;
  global uchar* seen;
  global float* offsets;
  global const int* mask;
  bool plain;
} Row;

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
      global const int *words, global float *offsets, int draws_at

// Declares `settings` and `row`, and narrows the other arguments to this work-group's draw.
#define BEGIN_DRAW                                                                                           \
  const Settings settings = ((global const Settings*)(words + draws_at))[get_group_id(1)];                   \
  const size_t row_size = settings.vocabulary;                                                               \
  const Row row = {                                                                                          \
      logits + settings.row * row_size, seen + settings.seen_slot * row_size,                                \
      offsets + max(settings.offset_slot, 0) * row_size, words + max(settings.mask_at, 0),                   \
      settings.penalty == 1.0f && settings.offset_slot < 0 && settings.mask_at < 0 && !settings.bans_stops}; \
  state += get_group_id(1), counter += get_group_id(1)

#define FOR_TOKENS(token) for (int token = get_global_id(0); token < settings.vocabulary; token += get_global_size(0))

// The same in runs of 8, so that likely tokens, which lie close together in a vocabulary, go to different work-groups.
#define FOR_SCATTERED_TOKENS(token)                                                                       \
  for (int token = (get_local_id(0) / 8 * get_num_groups(0) + get_group_id(0)) * 8 + get_local_id(0) % 8; \
       token < settings.vocabulary; token += get_global_size(0))

// A NaN stays one even in a token that is ruled out, since it shows that the whole row is wrong.
INLINE float adjusted(Row row, Settings settings, int token) {
  float logit = row.logits[token];
  if (row.plain) return logit;
  if (settings.penalty != 1.0f && (row.seen[token] & IN_TEXT))
    logit = logit > 0.0f ? logit / settings.penalty : logit * settings.penalty;
  const float offset = settings.offset_slot < 0 ? 0.0f : row.offsets[token];
  const bool ruled_out = offset == -INFINITY || (settings.bans_stops && (row.seen[token] & IS_STOP)) ||
                         (settings.mask_at >= 0 && !((uint)row.mask[token >> 5] >> (token & 31) & 1));
  return ruled_out && !isnan(logit) ? -INFINITY : logit + offset;
}

// The lowest key that min-p keeps, where the highest logit is `top`.
INLINE uint min_p_key(Settings settings, float top) {
  return settings.min_p_gap == -INFINITY ? 0 : key_of(top + settings.min_p_gap);
}
