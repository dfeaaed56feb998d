// One of a layer's products in decoder_persistent_mma. The work-group keeps all of x in local memory. `which` must be a
// constant throughout, so that the matrix's sizes are.
#pragma once
#include "fixed_point.h"
#include "functions.h"
#include "weight_ring.h"

typedef struct {
  Digits digits[MOST_CHUNKS];
  GroupScale scales[MOST_CHUNKS * 128 / W_GROUP];
  float2 sums[MOST_TILES][SUBGROUPS][8];
  float squares[SUBGROUPS];
} ProductMemory;

#define MOST_IN_FLIGHT 6

// Waits for the product's input.
INLINE void stage_input(int which, const global float* gamma, global float* exchange, uint tag,
                        local ProductMemory* memory) {
  const int columns = matrices[which].groups * W_GROUP, chunks = CEIL_DIV(columns, 128);
  const int turns = CEIL_DIV(chunks, SUBGROUPS), batch = CEIL_DIV(turns, CEIL_DIV(turns, MOST_IN_FLIGHT));
  const bool normalised = which == QKV || which == GATE_UP;
  float squares = 0.0f;
  KEEP_LOOP
  for (int first = subgroup_index(); first < chunks; first += batch * SUBGROUPS) {
    int offsets[MOST_VECTORS];
    float4 x[MOST_VECTORS], gammas[MOST_VECTORS];
    FOR_VECTORS(i, batch) {
      // Past the end a warp repeats its own first chunk, which costs less than a branch.
      const int chunk = first + i * SUBGROUPS < chunks ? first + i * SUBGROUPS : first;
      offsets[i] = 128 * chunk + 4 * subgroup_lane();
      if (columns % 128 != 0) offsets[i] = min(offsets[i], columns - 4);
      gammas[i] = normalised ? *(global const float4*)(gamma + offsets[i]) : 1.0f;
    }
    // Waiting on one word first spares the L2 cache, which all work-groups would ask for all of x again and again.
    global float* input = exchange + matrices[which].input_at;
    if (first < SUBGROUPS)
      receive_word(input + min(128 * first + (int)get_group_id(0) % 16 * 8, columns - 1), ~tag, tag);
    receive(x, input, offsets, batch, tag);
    FOR_VECTORS(i, batch) {
      const uint chunk = offsets[i] / 128u;
      if (128 * (first + i * SUBGROUPS) + 4 * subgroup_lane() < columns) squares += dot(x[i], x[i]);
      store_digits(memory->digits + chunk, memory->scales + chunk * (128 / W_GROUP), x[i] * gammas[i]);
    }
  }
  if (!normalised) return;
  squares = subgroup_sum(squares);
  if (subgroup_lane() == 0) memory->squares[subgroup_index()] = squares;
}

// This lane's share of two outputs, from the piece that starts at group `at` of the round and `first_group` of x.
INLINE float2 multiply_piece(local const Round* round, int at, local const ProductMemory* memory, int first_group,
                             int groups) {
  const int lane = subgroup_lane(), g = lane / 4, t = lane % 4;
  const bool whole = groups % 4 == 0;
  float2 sums = 0.0f;
  UNROLL
  for (int pair = 0; pair < 4; pair += 2) {
    const int column_group = first_group + pair + lane / 16, group = first_group + pair + t / 2;
    local const uint2* digits =
        memory->digits[0].blocks[0] + 16 * GROUP_BLOCKS * (whole ? column_group : min(column_group, groups - 1));
    const int2 products = multiply_groups(round->codes[at + pair], digits);
    const GroupScale x = memory->scales[whole ? group : min(group, groups - 1)];
    const uint scales = round->scales[at + pair + t / 2][g], zeros = round->zeros[at + pair + t / 2][g];
    const float2 zero = GROUP_ZERO_BYTES > 0 ? (float2)((int)(zeros & 255), (int)(zeros >> 8)) : W_ZERO;
    // Two lanes share a group, so each takes half of what the zero point removes.
    const float2 centred =
        (convert_float2(products) - zero * (0.5f * x.y)) * (float2)(widen_f16(scales), widen_f16(scales >> 16));
    if (whole || group < groups) sums += centred * x.x;
  }
  return sums;
}

INLINE void store_sums(float2 sums, local float2* to, bool wanted) {
  const int g = subgroup_lane() / 4, t = subgroup_lane() % 4;
  float sum = (t % 2 == 0 ? sums.x : sums.y) + subgroup_xor(t % 2 == 0 ? sums.y : sums.x, 1);
  sum += subgroup_xor(sum, 2);
  if (t < 2 && wanted) ((local float*)to)[2 * g + t] = sum;
}

// A tile's pieces leave one sum for each warp that they went to.
INLINE void multiply_job(Job job, local Ring* ring, RingPosition* position, local ProductMemory* memory) {
  const bool aligned = tile_pieces(job) == SUBGROUPS;
  float2 sums = 0.0f;
  local float2* to = memory->sums[0][0];
  bool complete = false;
  KEEP_LOOP
  for (uint first = 0; first < piece_count(job); first += SUBGROUPS) {
    const uint piece = first + subgroup_index(), tile = (aligned ? first : piece) / tile_pieces(job);
    const uint in_tile = aligned ? subgroup_index() : piece % tile_pieces(job);
    const int at = groups_before(piece, job) - groups_before(first, job);
    await_round(ring, *position, job, first);
    // Past the job's end this multiplies stale codes, and the sum is dropped.
    const float2 more = multiply_piece(ring->rounds + position->slot, at, memory, 4 * in_tile, job.matrix.groups);
    // The last round's sums go now, when their shuffles can hide behind the products.
    store_sums(sums, to, complete);
    release_round(ring, *position);
    advance(position);
    sums = complete ? more : sums + more;
    to = memory->sums[tile][in_tile % SUBGROUPS];
    complete = piece < piece_count(job) && (aligned || in_tile + SUBGROUPS >= tile_pieces(job));
  }
  store_sums(sums, to, complete);
}

// False, without waiting, if the work-group has no job in this product.
INLINE bool await_input(int which, int layer, local const Layer* buffers, global float* exchange, Residents residents,
                        local ProductMemory* memory) {
  if (residents.rank * matrices[which].job_tiles >= matrices[which].tiles) return false;
  stage_input(which, buffers->gammas[which / 2], exchange, tag_of(which == QKV ? layer - 1 : layer), memory);
  workers_barrier();
  return true;
}

// The work-group's jobs of one product. The last layer's output goes to y.
INLINE void run_product(int which, int layer, local const Layer* buffers, global float* exchange, global float* y,
                        Residents residents, local Ring* ring, RingPosition* position, local ProductMemory* memory) {
  const Matrix matrix = matrices[which];
  const int item = get_local_id(0);
  if (item == 0) ring->begun = 4 * layer + which;
  const uint tag = tag_of(layer), x_tag = tag_of(layer - 1);
  KEEP_LOOP
  for (int index = residents.rank; index * matrix.job_tiles < matrix.tiles; index += residents.size) {
    const Job job = job_at(index, buffers->weights[which], matrix);
    // Each of the first items finishes one pair of outputs. Its addends load while the warps multiply.
    const int n = 16 * job.first + 2 * item;
    const bool finishes = n < 16 * job.end, has_residual = which == ATTENTION_OUTPUT || which == DOWN;
    global float* residual = exchange + (which == DOWN ? matrices[GATE_UP].input_at : matrices[QKV].input_at) + n;
    float2 bias = 0.0f;
    uint2 seen = 0;
    if (finishes && buffers->biases[which]) bias = *(global const float2*)(buffers->biases[which] + n);
    if (finishes && has_residual) seen = (uint2)(observe((global uint*)residual), observe((global uint*)residual + 1));

    multiply_job(job, ring, position, memory);
    workers_barrier();

    if (finishes) {
      float2 sums = 0.0f;
      UNROLL
      for (int i = 0; i < SUBGROUPS; ++i) sums += 4 * i < matrix.groups ? memory->sums[item / 8][i][item % 8] : 0.0f;
      if (has_residual) {
        const uint expected = which == DOWN ? tag : x_tag;
        bias += (float2)(receive_word(residual, seen.x, expected), receive_word(residual + 1, seen.y, expected));
      } else {
        float squares = 0.0f;
        UNROLL
        for (int warp = 0; warp < SUBGROUPS; ++warp) squares += memory->squares[warp];
        sums *= rsqrt(squares * (1.0f / HIDDEN) + matrix.epsilon);
      }
      sums += bias;
      global float* output = exchange + matrix.output_at;
      if (which == GATE_UP) {
        send(output + n / 2, ACTIVATION(sums.x) * sums.y, tag);
      } else if (which == DOWN && layer == LAYERS - 1) {
        y[n] = sums.x, y[n + 1] = sums.y;
      } else {
        send(output + n, sums.x, tag), send(output + n + 1, sums.y, tag);
      }
    }
    workers_barrier();
  }
}
