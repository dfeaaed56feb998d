// Leaves in `state` the logarithm of the summed weights of the tokens still kept, which makes weights probabilities.
#include "sample.h"

INLINE float rescale(float from, float to) { return from == -INFINITY ? 0.0f : exp(from - to); }

// Combines every item's (top, sum of exp(score - top)).
INLINE float2 combine(float2 own, local float* shared) {
  const float top = group_max(own.x, shared);
  return (float2)(top, group_sum(own.y * rescale(own.x, top), shared));
}

INLINE float2 include(float2 own, float top, float sum) {
  const float new_top = fmax(own.x, top);
  return (float2)(new_top, own.y * rescale(own.x, new_top) + sum * rescale(top, new_top));
}

KERNEL sample_total(SAMPLE_ARGUMENTS) {
  local float shared[SUBGROUPS];
  local int flag;
  BEGIN_DRAW;
  global float* partials = (global float*)state->partials;
  float2 own = (float2)(-INFINITY, 0.0f);
  FOR_TOKENS(token) {
    if (settings.top_p >= 1.0f) break;
    const float logit = adjusted(row, settings, token);
    if (key_of(logit) >= max(1u, state->lowest_kept)) own = include(own, logit * settings.inverse_temperature, 1.0f);
  }
  own = combine(own, shared);
  if (get_local_id(0) == 0) {
    publish_float(partials + 2 * get_group_id(0), own.x);
    publish_float(partials + 2 * get_group_id(0) + 1, own.y);
  }
  const bool last = arrives_last(counter, get_num_groups(0), &flag);

  own = (float2)(-INFINITY, 0.0f);
  for (int i = get_local_id(0); last && i < get_num_groups(0); i += GROUP_SIZE) {
    own = include(own, observe_float(partials + 2 * i), observe_float(partials + 2 * i + 1));
  }
  own = combine(own, shared);
  if (last && get_local_id(0) == 0) state->log_total = own.x + log(own.y);
}
