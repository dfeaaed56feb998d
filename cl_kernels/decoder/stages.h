// The list of stages that decoder_persistent_mma walks, and how work-groups keep in step along it.
// kernel_selector/decoder/stage_list.hpp writes the list.
//
// A stage is one node of the region. It is cut into jobs, which the resident work-groups take in turn. Its results go
// to an area of the exchange (exchange.h), which a later stage uses again with the other tag. That is safe since no
// work-group starts a stage before all have finished the one that lies LAG stages back.
#pragma once
#include "exchange.h"
#include "mma.h"

#define PRODUCT_STAGE 0
#define ATTENTION_STAGE 1
#define NORM_STAGE 2
#define ELTWISE_STAGE 3
#define ROUTING_STAGE 4
#define COMBINE_STAGE 5

// A stage's 32 words, one in each lane of a warp, so that the next stage costs a register while it loads.
typedef uint Stage;

// What sets a stage apart from others of its type: a place in that type's table of constants.
INLINE int type_of(Stage stage) { return subgroup_get(stage, 0); }
INLINE int kind_of(Stage stage) { return subgroup_get(stage, 1); }

// Its buffers are the primitive's inputs in their order, and then these. An absent one is null.
#define OUTPUT_BUFFER 11
#define SECOND_OUTPUT_BUFFER 12
#define PARTIALS_BUFFER 13
#define FIRST_BUFFER_WORD 4

INLINE global void* buffer_of(Stage stage, int buffer) {
  const int word = FIRST_BUFFER_WORD + 2 * buffer;
  return (global void*)upsample(subgroup_get(stage, word + 1), subgroup_get(stage, word));
}

// The region's own inputs and output have no tags.
INLINE Channel channel_of(Stage stage, int buffer) {
  const uint bits = subgroup_get(stage, 3) >> 2 * buffer;
  const Channel channel = {buffer_of(stage, buffer), bits & 1, bits >> 1 & 1};
  return channel;
}

// word_from for a whole warp, as RECEIVE is.
INLINE float word_together(Channel from, int index, uint seen) {
  for (uint trips = 0; warp_any((seen ^ from.tag) & from.mask); count_trip(&trips)) seen = look_at(from, index);
  return as_float(seen & ~from.mask);
}

// The place of a work-group in a stage, which is also its first job. Each stage starts where the one before left off,
// so that stages of few jobs fall to different work-groups.
INLINE Residents place_in(Stage stage, Residents residents) {
  for (residents.rank -= subgroup_get(stage, 2); residents.rank < 0;) residents.rank += residents.size;
  return residents;
}

// Each job must end in a barrier, after which the work-group has read its inputs and may use local memory anew.
#define FOR_JOBS(job, place, count) \
  KEEP_LOOP                         \
  for (int job = (place).rank; job < (count); job += (place).size)

// `finished` counts, for each stage, the work-groups that are through with it. A count is loaded one stage before it is
// needed, when it is nearly always complete.
INLINE uint look_back(global uint* finished, int index, Residents residents) {
  return index < LAG ? residents.size : observe(finished + index - LAG);
}

INLINE void await_stragglers(global uint* finished, int index, Residents residents, uint seen) {
  for (uint trips = 0; seen != residents.size; count_trip(&trips)) seen = look_back(finished, index, residents);
}
