// y[t] = residual[t] + gates[t] * shared[t] + the sum over k of weights[t][k] * row(t, k), in f32.
//
// With EXPERTS, row(t, k) is rows[experts[t][k]][t]; without, rows[t][k]. Where there are `experts`, one that is
// negative or out of range is skipped and its row is not read. An item takes one vector of a token and issues all its
// TOP_K loads before any arithmetic. Each of a sub-group's first lanes fetches one expert and weight for all of them.
// Constants: TYPE, TOP_K, VECTOR (which divides `width`), HAS_EXPERTS, HAS_RESIDUAL, HAS_SHARED.
#include "subgroup.h"
#include "vector.h"

#define TURNS CEIL_DIV(TOP_K, SUBGROUP_SIZE)

#ifdef EXPERTS
#define ROW(expert, k) ((size_t)(expert)*tokens + token)
#define EXISTS(expert) ((expert) >= 0 && (expert) < EXPERTS)
#else
#define ROW(expert, k) (token * TOP_K + (k))
#define EXISTS(expert) ((expert) >= 0)
#endif

typedef STORED(TYPE) Element;
typedef STORED_VECTOR(TYPE) Pack;

KERNEL expert_combine(global const Element* restrict rows, global const float* restrict weights,
                      global const int* restrict experts, global const Element* restrict residual,
                      global const Element* restrict shared, global const float* restrict gates,
                      global Element* restrict y, uint width, uint tokens) {
  const uint blocks = CEIL_DIV(width, GROUP_SIZE * VECTOR);
  const size_t token = get_group_id(0) / blocks;
  const uint first = (get_group_id(0) % blocks * GROUP_SIZE + get_local_id(0)) * VECTOR;
  int own_experts[TURNS];
  float own_weights[TURNS];
  UNROLL
  for (int turn = 0; turn < TURNS; ++turn) {
    const size_t slot = token * TOP_K + min(turn * SUBGROUP_SIZE + subgroup_lane(), TOP_K - 1);
    own_experts[turn] = HAS_EXPERTS ? experts[slot] : 0, own_weights[turn] = weights[slot];
  }

  Pack packs[TOP_K];
  bool present[TOP_K];
  UNROLL
  for (int k = 0; k < TOP_K; ++k) {
    const int expert = HAS_EXPERTS ? subgroup_get(own_experts[k / SUBGROUP_SIZE], k % SUBGROUP_SIZE) : 0;
    present[k] = EXISTS(expert) && first < width;
    packs[k] = present[k] ? *(global const Pack*)(rows + ROW(expert, k) * width + first) : (Pack)0;
  }
  floatv sum = HAS_RESIDUAL && first < width ? LOAD_VECTOR(TYPE, residual + token * width + first) : 0.0f;
  if (HAS_SHARED && first < width) sum += gates[token] * LOAD_VECTOR(TYPE, shared + token * width + first);
  UNROLL
  for (int k = 0; k < TOP_K; ++k) {
    const float weight = subgroup_get_float(own_weights[k / SUBGROUP_SIZE], k % SUBGROUP_SIZE);
    sum += (present[k] ? weight : 0.0f) * WIDEN_VECTOR(TYPE, packs[k]);
  }
  if (first < width) STORE_VECTOR(TYPE, y + token * width + first, sum);
}
