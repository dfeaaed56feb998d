// The last step of sampling. Greedy choice takes the highest logit, the lowest token on a tie. With RANDOM each score
// first gets Gumbel noise, which makes the highest a draw from the softmax. The noise depends on the seed, the position
// and the token. Constants: RANDOM, TOKEN_TYPE, POSITION_TYPE.
#pragma once
#include "sample.h"

#define DRAW_ARGUMENTS \
  SAMPLE_ARGUMENTS, global STORED(TOKEN_TYPE) * next_token, global STORED(POSITION_TYPE) * next_position, int position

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
INLINE ulong candidate(float logit, int token, Settings settings, int position) {
  const ulong stream = mix_bits(mix_bits(settings.seed) + position);
  return upsample(key_of(RANDOM ? logit * settings.inverse_temperature + gumbel(stream, token) : logit), ~(uint)token);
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

// Writes the token, with its position, where the model's next inference reads them.
INLINE void announce(ulong best, global uchar* seen, Settings settings, global STORED(TOKEN_TYPE) * next_token,
                     global STORED(POSITION_TYPE) * next_position, int position) {
  const uint token = min(~(uint)best, (uint)settings.vocabulary - 1);
  *next_token = token;
  if (next_position) *next_position = position;
  seen[token] = 1;
}
