// A causal convolution of each channel along a sequence's tokens, which continues the inputs that its state holds:
//
//   input = x * before;  y = activation(filter . the last TAPS inputs + bias) * after
//
// A state is [CHANNELS][KEPT], the oldest input first, and the filters are [CHANNELS][TAPS]. `columns` has the column
// of each channel in x, then in `before`, then in `after`. A work-item takes one channel of one row, and keeps the
// state if the step asks for it there. Constants: CHANNELS, TAPS, KEPT, SLOT_FLOATS, and the flags BEFORE, AFTER, BIAS
// and SILU.
#include "step_runs.h"

#define WINDOW (KEPT > TAPS ? KEPT : TAPS)

typedef struct {
  Columns x, before, after;
} Sources;

KERNEL short_convolution(global const float* x, global const float* before, global const float* after,
                         global const int* columns, global const float* filters, global const float* bias,
                         global float* states, global const int* step, global float* y, Sources sources) {
  const int row = get_group_id(0), channel = get_group_id(1) * GROUP_SIZE + get_local_id(0);
  if (channel >= CHANNELS) return;
  const StepRow own = step_row(step, row);
  const Run run = run_at(step, own.run);

  float window[WINDOW];
  UNROLL
  for (int i = 0; i < WINDOW; ++i) {
    const int number = own.number - (WINDOW - 1) + i;
    if (number >= 0) {
      window[i] = row_in(x, sources.x, row_of(run, number))[columns[channel]];
#ifdef BEFORE
      window[i] *= row_in(before, sources.before, row_of(run, number))[columns[CHANNELS + channel]];
#endif
    } else {
      window[i] = run.from == NO_SLOT ? 0.0f : states[(size_t)run.from * SLOT_FLOATS + channel * KEPT + KEPT + number];
    }
  }

  float sum = 0.0f;
  UNROLL
  for (int i = 0; i < TAPS; ++i) sum += filters[channel * TAPS + i] * window[WINDOW - TAPS + i];
#ifdef BIAS
  sum += bias[channel];
#endif
#ifdef SILU
  sum /= 1.0f + exp(-sum);
#endif
#ifdef AFTER
  sum *= row_in(after, sources.after, row)[columns[2 * CHANNELS + channel]];
#endif
  y[(size_t)row * CHANNELS + channel] = sum;

  if (own.to == NO_SLOT) return;
  UNROLL
  for (int i = 0; i < KEPT; ++i) states[(size_t)own.to * SLOT_FLOATS + channel * KEPT + i] = window[WINDOW - KEPT + i];
}
