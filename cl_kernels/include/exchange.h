// How the work-groups of one launch wait for each other's results without the risk of a hang.
//
// A device need not run all work-groups at once, so they first hold a roll call (occupancy discovery). Only those that
// answer, and so are known to be resident together, share the work. The others return.
//
// A float travels through global memory with a tag in its lowest bit, and its readers load it until the tag is the one
// they expect. That is one trip to memory, where a barrier and a load would be three. Successive values of a word take
// turns at the tags 0 and 1, so all readers of one must be done before the next is written.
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

// Floats that pass between work-groups. With a mask and a tag of 0 they are plain floats, for which nobody waits.
typedef struct {
  global float* at;
  uint tag, mask;
} Channel;

INLINE void send_to(Channel to, int index, float x) {
  publish((global uint*)to.at + index, (as_uint(x) & ~to.mask) | to.tag);
}

INLINE void send4_to(Channel to, int index, float4 x) {
  publish4((global uint*)to.at + index, (as_uint4(x) & ~to.mask) | to.tag);
}

INLINE uint look_at(Channel from, int index) { return observe((global uint*)from.at + index); }

// `seen` is what an earlier look at the word gave.
INLINE float word_from(Channel from, int index, uint seen) {
  for (uint trips = 0; (seen ^ from.tag) & from.mask; count_trip(&trips)) seen = look_at(from, index);
  return as_float(seen & ~from.mask);
}

INLINE bool is_late(Channel from, float4 x) {
  const uint4 wrong = as_uint4(x) ^ from.tag;
  return (wrong.x | wrong.y | wrong.z | wrong.w) & from.mask;
}

INLINE float4 untagged(Channel from, float4 x) { return as_float4(as_uint4(x) & ~from.mask); }

// Waits for `count` vectors at once, and leaves their tags on. Only those that have not come are loaded again. It is a
// macro since a count that is constant only after inlining does not keep the array in registers.
//
// It is for a whole warp (mma.h), which leaves it together. Lanes that part in a long wait stay apart afterwards, and
// each shuffle then takes many times as long.
#define RECEIVE(values, count, from, i, index) RECEIVE_IF(true, values, count, from, i, index)
// One that is not `wanted` is 0, but for its tag.
#define RECEIVE_IF(wanted, values, count, from, i, index) RECEIVE_WHILE(warp_any, wanted, values, count, from, i, index)
#define RECEIVE_WHILE(any, wanted, values, count, from, i, index)                          \
  do {                                                                                     \
    UNROLL                                                                                 \
    for (int i = 0; i < (count); ++i)                                                      \
      (values)[i] = (wanted) ? observe_float4((from).at + (index)) : as_float((from).tag); \
    for (uint trips = 0;; count_trip(&trips)) {                                            \
      bool waiting = false;                                                                \
      UNROLL                                                                               \
      for (int i = 0; i < (count); ++i) waiting |= is_late(from, (values)[i]);             \
      if (!any(waiting)) break;                                                            \
      UNROLL                                                                               \
      for (int i = 0; i < (count); ++i) {                                                  \
        if (is_late(from, (values)[i])) (values)[i] = observe_float4((from).at + (index)); \
      }                                                                                    \
    }                                                                                      \
  } while (0)

// The functions of release 0.1.0, for kernels written against it.
#define MOST_VECTORS 10
#define FOR_VECTORS(i, count)            \
  UNROLL                                 \
  for (int i = 0; i < MOST_VECTORS; ++i) \
    if (i < (count))
INLINE uint tagged(float x, uint tag) { return (as_uint(x) & ~1u) | tag; }
INLINE bool has_tag(float4 x, uint tag) { return !is_late((Channel){0, tag, 1}, x); }
INLINE void send(global float* to, float x, uint tag) { send_to((Channel){to, tag, 1}, 0, x); }
INLINE void send4(global float* to, float4 x, uint tag) { send4_to((Channel){to, tag, 1}, 0, x); }
INLINE float receive_word(global float* from, uint seen, uint tag) {
  return word_from((Channel){from, tag, 1}, 0, seen);
}
INLINE void receive(float4* values, global float* from, const int* offsets, int count, uint tag) {
  const Channel channel = {from, tag, 1};
  RECEIVE_WHILE((bool), true, values, count, channel, i, offsets[i]);
  FOR_VECTORS(i, count) values[i] = untagged(channel, values[i]);
}
