// The last step of sampling. Greedy choice takes the highest logit, the lowest token on a tie. With `random` each score
// first gets Gumbel noise, which makes the highest a draw from the softmax. The noise depends on the seed, the position
// and the token.
#pragma once
#include "sample.h"

#define DRAW_ARGUMENTS SAMPLE_ARGUMENTS, global int* drawn

// What stands in a token's place if the logits allow none: selector::NoToken.
#define NAN_LOGIT -1
#define ALL_RULED_OUT -2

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

// A candidate is its key above its inverted token, so the best is the largest.
INLINE ulong candidate(float logit, int token, Settings settings) {
  if (settings.random) {
    const ulong stream = mix_bits(mix_bits(upsample(settings.seed_high, settings.seed_low)) + settings.position);
    logit = logit * settings.inverse_temperature + gumbel(stream, token);
  }
  return upsample(key_of(logit), ~(uint)token);
}

INLINE ulong group_best(ulong own, local ulong* shared) {
  shared[get_local_id(0)] = own;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int step = GROUP_SIZE / 2; step > 0; step /= 2) {
    if (get_local_id(0) < step) shared[get_local_id(0)] = own = max(own, shared[get_local_id(0) + step]);
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  return own;
}

// One item writes the token, once all work-groups have been through the logits.
INLINE void announce(ulong best, global uchar* seen, global State* state, Settings settings, global int* drawn) {
  const int token = observe(&state->has_nan)          ? NAN_LOGIT
                    : best >> 32 <= key_of(-INFINITY) ? ALL_RULED_OUT
                                                      : ~(uint)best;
  drawn[settings.token_slot] = token;
  if (token >= 0 && settings.penalty != 1.0f) seen[token] = 1;
  publish(&state->has_nan, 0);
}
