// Takes ROWS rows through a region's list of stages (stages.h) in one launch, with one work-group a compute unit.
//
// Between launches memory is idle. Here weights are always on their way (weight_ring.h), and results pass between
// work-groups through `exchange` (exchange.h), which decoder_begin has readied. The kernel is built with just the types
// and kinds of stage that occur.
//
// `clocks` gets, for profiles, the times at which the last work-group started, and finished each stage.
#include "common.h"

#if INLINE_PTX && ROWS > 2
// What follows from an item's number alone would be computed once for all stages, and take registers throughout,
// which several rows cannot spare.
INLINE uint item_number(void) {
  uint number;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
  return number % GROUP_SIZE;
}
#define get_local_id(axis) item_number()
#endif

#include "mma.h"

#ifdef PTX_EMULATED
// Unrolled and inlined, this takes a CPU's compiler minutes.
#undef UNROLL
#undef INLINE
#define UNROLL KEEP_LOOP
#define INLINE EMULATED
#endif

#include "attention_stage.h"
#include "expert_stages.h"
#include "fixed_point.h"
#include "producer.h"
#include "row_stages.h"
#include "tf32_product.h"

// clang-format off
#define PRODUCT_STAGE_CODE(KIND, M) #include "product_stage.h"
// clang-format on
#define DEFINE_PRODUCT(KIND) PRODUCT_STAGE_CODE(KIND, (matrices + KIND))
FOR_PRODUCTS(DEFINE_PRODUCT)

typedef union {
  ProductMemory product;
  SplitMemory split;
  float warp_sums[SUBGROUPS];
} Memory;

// In nanoseconds, the same on all compute units.
INLINE void note_time(global uint* clocks, int index) {
  uint time = index;
#if INLINE_PTX
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(time));
#endif
  atomic_max(clocks + index, time);
}

#define RUN_PRODUCT(KIND) \
  case KIND: run_product_##KIND(stage, index, place, &ring, &position, &routing, &memory.product); break;

// The exchange starts with the roll and the stages' counts. The stages name `y` and the `held` inputs by address. As
// arguments, the driver keeps them until the launch has ended.
KERNEL decoder_persistent_mma(global const Stage* stages, int count, global const int* step, global uint* exchange,
                              global uint* clocks, global void* y, global void* held_0, global void* held_1,
                              global void* held_2, global void* held_3, global void* held_4, global void* held_5,
                              global void* held_6, global void* held_7) {
  local Ring ring;
  local Memory memory;
  local Routing routing;
  local RowKeys row_keys[ATTENTION_KIND_COUNT][ROWS];
  local Residents answer;
  global uint* finished = exchange + ROLL_WORDS;
  Stage next = stages[subgroup_lane()];
  if (get_local_id(0) == 0) answer = answer_roll_call(exchange);
  if (get_local_id(0) == 32) ring.begun = routing.count = 0, note_time(clocks, 0);
  if (subgroup_index() == 1) init_round(&ring, subgroup_lane());
  for (int kind = subgroup_index() - 2; kind >= 0 && kind < ATTENTION_KIND_COUNT; kind += GROUP_SIZE / 32 - 2)
    share_slots(attention_kinds + kind, step, row_keys[kind]);
  barrier(CLK_LOCAL_MEM_FENCE);
  const Residents residents = answer;
  if (residents.rank >= residents.size) return;

#if INLINE_PTX
  // The shuffle shows the compiler that a warp's lanes agree.
  if (subgroup_get(subgroup_index(), 0) == SUBGROUPS) {
    run_producer(&ring, &routing, stages, count, residents, step, row_keys);
    return;
  }
#endif
  RingPosition position = {0, 0};
  uint seen = residents.size;
  KEEP_LOOP
  for (int index = 0; index < count; ++index) {
    const Stage stage = next;
    await_stragglers(finished, index, residents, seen);
    next = stages[32 * (index + 1) + subgroup_lane()], seen = look_back(finished, index + 1, residents);
    const Residents place = place_in(stage, residents);
    switch (type_of(stage)) {
      case PRODUCT_STAGE:
        switch (kind_of(stage)) { FOR_PRODUCTS(RUN_PRODUCT) }
        break;
      case ATTENTION_STAGE: run_attention(stage, place, step, row_keys[kind_of(stage)], &memory.split); break;
#ifdef NORM_KINDS
      case NORM_STAGE: run_norm(stage, place, memory.warp_sums); break;
#endif
#ifdef ELTWISE_KINDS
      case ELTWISE_STAGE: run_eltwise(stage, place); break;
#endif
#ifdef EXPERTS
      case ROUTING_STAGE: run_routing(stage, index, place, &routing, &ring.begun); break;
      case COMBINE_STAGE: run_combine(stage, place, &routing); break;
#endif
    }
    if (get_local_id(0) == WORKERS - 1) atomic_inc(finished + index), note_time(clocks, index + 1);
  }
}
