// The last step of sampling. Greedy choice takes the highest logit, the lowest token on a tie. With `random` each score
// first gets Gumbel noise, which makes the highest a draw from the softmax. The noise depends on the seed, the position
// and the token.
#pragma once
#include "sample.h"

#define DRAW_ARGUMENTS SAMPLE_ARGUMENTS, global int* drawn

// What stands in a token's place if the logits allow none: selector::NoToken.
#define NAN_LOGIT -1
#define ALL_RULED_OUT -2
#define VOID_DRAW -3

INLINE ulong mix_bits(ulong x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ul;
  x = (x ^ x >> 27) * 0x94d049bb133111ebul;
  return x ^ x >> 31;
}

// A token wins when its exponential variate is small, so that end of the range gets the fine steps.
INLINE float gumbel(ulong stream, int token) {
  const float uniform =
      fmin(((float)(mix_bits(stream + token * 0x9e3779b97f4a7c15ul) >> 24) + 0.5f) * 0x1p-40f, 0.99999994f);
  return -log(-log1p(-uniform));
}

INLINE ulong candidate(float logit, int token, Settings settings) {
  if (settings.random) {
    const ulong stream = mix_bits(mix_bits(upsample(settings.seed_high, settings.seed_low)) + settings.position);
    logit = logit * settings.inverse_temperature + gumbel(stream, token);
  }
  return rank_of(logit, token);
}

// One item writes the token, once all work-groups have been through the logits.
INLINE void announce(ulong best, Row row, global State* state, Settings settings, global int* drawn) {
  const bool is_void = settings.after >= 0 && drawn[settings.token_slot - 1] != settings.after;
  const int token = is_void                           ? VOID_DRAW
                    : observe(&state->has_nan)        ? NAN_LOGIT
                    : best >> 32 <= key_of(-INFINITY) ? ALL_RULED_OUT
                                                      : token_of(best);
  drawn[settings.token_slot] = token;
  publish(&state->has_nan, 0);
  if (token < 0) return;
  const bool first = settings.presence_penalty != 0.0f && !(row.seen[token] & IN_ANSWER);
  if (settings.offset_slot >= 0 && (first || settings.frequency_penalty != 0.0f))
    row.offsets[token] -= settings.frequency_penalty + (first ? settings.presence_penalty : 0.0f);
  if (settings.penalty != 1.0f || first) row.seen[token] |= IN_TEXT | IN_ANSWER;
}
