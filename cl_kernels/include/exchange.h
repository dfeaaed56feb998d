// How the work-groups of one launch wait for each other's results without the risk of a hang.
//
// A device need not run all work-groups at once, so they first hold a roll call (occupancy discovery). Only those that
// answer, and so are known to be resident together, share the work. The others return.
//
// A float travels through global memory with a tag in its lowest bit, and its readers load it until the tag is the one
// they expect. That is one trip to memory, where a barrier and a load would be three. Successive values of a word take
// turns at the tags 0 and 1, so the next must depend on something that each reader of the last wrote after reading it.
#pragma once
#include "handover.h"
#include "watchdog.h"

// The work-groups that answered the roll call, and the place of this one among them.
typedef struct {
  int rank, size;
} Residents;

// Its name in release 0.1.0.
typedef Residents Crew;

// In trips to memory. An idle device starts all work-groups within a few.
#define ROLL_CALL_PATIENCE 200

// For one item of each work-group. Both words of `roll` start at 0. The work-group is late if rank >= size.
INLINE Residents answer_roll_call(global uint* roll) {
  Residents residents = {atomic_inc(roll), 0};
  if (residents.rank == 0) {
    for (int i = 0; i < ROLL_CALL_PATIENCE && residents.size < get_num_groups(0); ++i) residents.size = observe(roll);
    publish(roll + 1, residents.size);
  }
  for (uint trips = 0; residents.size == 0; count_trip(&trips)) residents.size = observe(roll + 1);
  return residents;
}

INLINE uint tagged(float x, uint tag) { return (as_uint(x) & ~1u) | tag; }
INLINE void send(global float* to, float x, uint tag) { publish((global uint*)to, tagged(x, tag)); }
INLINE void send4(global float* to, float4 x, uint tag) { publish4((global uint*)to, (as_uint4(x) & ~1u) | tag); }

INLINE bool has_tag(float4 x, uint tag) {
  const uint4 wrong = as_uint4(x) ^ tag;
  return ((wrong.x | wrong.y | wrong.z | wrong.w) & 1) == 0;
}

// The count is a constant only after inlining, which is too late for a loop that is to keep arrays in registers.
#define MOST_VECTORS 10
#define FOR_VECTORS(i, count)            \
  UNROLL                                 \
  for (int i = 0; i < MOST_VECTORS; ++i) \
    if (i < (count))

// Waits for `count` vectors at once. Only those that have not come are loaded again.
INLINE void receive(float4* values, global float* from, const int* offsets, int count, uint tag) {
  FOR_VECTORS(i, count) values[i] = observe_float4(from + offsets[i]);
  for (uint trips = 0;; count_trip(&trips)) {
    bool waiting = false;
    FOR_VECTORS(i, count) waiting |= !has_tag(values[i], tag);
    if (!waiting) break;
    FOR_VECTORS(i, count) {
      if (!has_tag(values[i], tag)) values[i] = observe_float4(from + offsets[i]);
    }
  }
  FOR_VECTORS(i, count) values[i] = as_float4(as_uint4(values[i]) & ~1u);
}

// `seen` is what an earlier load of the word gave.
INLINE float receive_word(global float* from, uint seen, uint tag) {
  for (uint trips = 0; (seen & 1) != tag; count_trip(&trips)) seen = observe((global uint*)from);
  return as_float(seen & ~1u);
}
