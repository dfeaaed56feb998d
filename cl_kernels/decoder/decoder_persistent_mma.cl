// One token through LAYERS decoder layers in one launch, with one work-group a compute unit.
//
// Between launches memory is idle. Here weights are always on their way (weight_ring.h), and results pass
// between work-groups through `exchange` (exchange.h), which decoder_begin has readied. A layer is a chain in which
// every step reads all that the step before wrote, so each word can serve all layers.
//
// `clocks` gets the time at the start and after each of a layer's five nodes, for profiles.
#include "decoder_attention.h"
#include "decoder_product.h"

#define LAYER_ARGUMENTS(i)                                                                                           \
  global const uchar *qkv##i, global const uchar *o##i, global const uchar *gate_up##i, global const uchar *down##i, \
      global const float *qkv_bias##i, global const float *o_bias##i, global const float *gate_up_bias##i,           \
      global const float *down_bias##i, global const float *gamma##i, global const float *mlp_gamma##i,              \
      global const float *q_gamma##i, global const float *k_gamma##i, global Cached *k_cache##i,                     \
      global Cached *v_cache##i,

#define KEEP_LAYER(i)                                                          \
  layers[i] = (Layer){{qkv##i, o##i, gate_up##i, down##i},                     \
                      {qkv_bias##i, o_bias##i, gate_up_bias##i, down_bias##i}, \
                      {gamma##i, mlp_gamma##i},                                \
                      q_gamma##i,                                              \
                      k_gamma##i,                                              \
                      k_cache##i,                                              \
                      v_cache##i};

typedef union {
  ProductMemory product;
  SplitMemory split;
} Memory;

INLINE void note_time(Residents residents, global uint* clocks, int index) {
  if (residents.rank != 0 || get_local_id(0) != 0) return;
  uint time = index;
#if INLINE_PTX
  asm volatile("mov.u32 %0, %%clock;" : "=r"(time));
#endif
  clocks[index] = time;
}

// A layer's small vectors would otherwise come from memory just when they are needed.
INLINE void prefetch_vectors(local const Layer* buffers) {
  UNROLL
  for (int i = 0; i < 4; ++i) {
    if (buffers->biases[i]) prefetch_bulk(buffers->biases[i], 64 * matrices[i].tiles);
  }
  prefetch_bulk(buffers->gammas[0], 4 * HIDDEN), prefetch_bulk(buffers->gammas[1], 4 * HIDDEN);
}

#if INLINE_PTX
INLINE void run_producer(local Ring* ring, local const Layer* layers, Residents residents) {
  RingPosition position = {0, 0};
  KEEP_LOOP
  for (int layer = 0; layer < LAYERS; ++layer) {
    if (residents.rank == residents.size - 1) prefetch_vectors(layers + layer);
    UNROLL
    for (int which = 0; which < 4; ++which)
      produce_weights(ring, &position, 4 * layer + which, layers[layer].weights[which], matrices[which], residents);
  }
}
#endif

// Attention counts as done when the next product has its input. The first work-group has a job in every product.
#define RUN_PRODUCT(which)                                                                                \
  if (await_input(which, layer, layers + layer, exchange, residents, &memory.product)) {                  \
    if (which == ATTENTION_OUTPUT) note_time(residents, clocks, 5 * layer + 2);                           \
    run_product(which, layer, layers + layer, exchange, y, residents, &ring, &position, &memory.product); \
    note_time(residents, clocks, 5 * layer + (which == QKV ? 1 : which + 2));                             \
  }

KERNEL decoder_persistent_mma(FOR_LAYERS(LAYER_ARGUMENTS) global const int* step, global const float* cosines,
                              global const float* sines, global float* exchange, global float* y, global uint* clocks) {
  local Ring ring;
  local Memory memory;
  local Layer layers[LAYERS];
  local Residents answer;
  // Not in registers, of which the products and attention need all.
  local Sequence sequence;
  if (get_local_id(0) == 128) sequence = sequence_at(step, 0);
  if (get_local_id(0) == 0) answer = answer_roll_call((global uint*)exchange);
  if (get_local_id(0) == 32) {
    FOR_LAYERS(KEEP_LAYER)
  }
  if (get_local_id(0) == 96) ring.begun = 0;
  if (subgroup_index() == 2 && subgroup_lane() < SLOTS) init_slot(&ring, subgroup_lane());
  barrier(CLK_LOCAL_MEM_FENCE);
  const Residents residents = answer;
  if (residents.rank >= residents.size) return;

#if INLINE_PTX
  if (get_local_id(0) == WORKERS) run_producer(&ring, layers, residents);
  if (get_local_id(0) >= WORKERS) return;
#endif
  RingPosition position = {0, 0};
  note_time(residents, clocks, 0);
  KEEP_LOOP
  for (int layer = 0; layer < LAYERS; ++layer) {
    RUN_PRODUCT(QKV)
    run_attention(layer, residents, (Token){step, cosines, sines, sequence}, layers + layer, exchange, &memory.split);
    RUN_PRODUCT(ATTENTION_OUTPUT)
    RUN_PRODUCT(GATE_UP)
    RUN_PRODUCT(DOWN)
  }
}
