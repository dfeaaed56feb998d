// The log softmax of rows of logits, at one token and at the most likely ones. logprobs_parts leaves a Part for each
// share of a row, and logprobs_merge joins a row's parts. Work-groups are numbered (part, score).
#pragma once
#include "ranking.h"
#include "subgroup.h"

// selector::Score, field for field.
typedef struct {
  int row, token, top, output_at;
} Score;

#define MOST_TOP 20

typedef struct {
  float highest;
  float total;            // Of exp(logit - highest).
  ulong ranks[MOST_TOP];  // The best first, and 0 once no token is left.
} Part;

#define LOGPROBS_ARGUMENTS \
  global const float *restrict logits, global const int *words, global Part *parts, int scores_at, int vocabulary

// It is 0 for two infinities that are equal.
INLINE float below(float logit, float highest) { return logit == highest ? 0.0f : logit - highest; }

// As group_best, but all items get it, and `shared` may be reused at once.
INLINE ulong best_for_all(ulong own, local ulong* shared) {
  group_best(own, shared);
  const ulong best = shared[0];
  barrier(CLK_LOCAL_MEM_FENCE);
  return best;
}
