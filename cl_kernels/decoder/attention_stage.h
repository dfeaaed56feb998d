// A stage of attention. One work-group takes each job (attention_rows.h), and then one warp merges each 16 elements of
// the result.
//
// Rows of one sequence see each other's keys. A work-group appends all that fall into its split, so some are written
// twice, with the same bits.
#pragma once
#include "new_rows.h"

typedef struct {
  AttentionMemory walk;
  NewRows fresh;
} SplitMemory;

// A split's sums for one head, then its top score, the sum of its weights, and the bit of the top that the tag took.
INLINE int partial_at(int slot, int head) { return (head * SLOTS + slot) * (D + 8); }

INLINE float reciprocal_or_0(float x) { return x == 0.0f ? 0.0f : 1.0f / x; }

// As final_total, for a head of any KV head.
INLINE float final_total_of(global const float* sinks, int head, float top, float total) {
  Head h = {0};
  h.sinks = sinks, h.kv_head = head / GROUP;
  return final_total(&h, head % GROUP, top, total);
}

INLINE void send_split(global const float* sinks, int kv_head, int row, int slot, bool alone, Channel partials,
                       Channel output, local const SplitMemory* memory) {
  KEEP_LOOP
  for (uint i = 4 * get_local_id(0); i < GROUP * D; i += 4 * WORKERS) {
    const int head = kv_head * GROUP + i / D, d = i % D;
    const Combined all = combine_warps(&memory->walk, i / D, d / 4);
    if (alone) {
      send4_to(output, (row * HEADS + head) * D + d,
               all.sum * reciprocal_or_0(final_total_of(sinks, head, all.top, all.total)));
    } else {
      send4_to(partials, partial_at(slot, head) + d, all.sum);
      if (d < 8)
        send4_to(partials, partial_at(slot, head) + D + d,
                 (float4)(all.top, all.total, as_float(as_uint(all.top) << 31), 0.0f));
    }
  }
}

INLINE void attend(Stage stage, global const int* step, local const RowKeys* rows, int number,
                   local SplitMemory* memory) {
  Head h;
  const KeyJob job = key_job(stage, step, rows, number, &h);
  Walk walk;
  walk.group_row = walk.warp_row = 0;
  walk.first = job.first_key + 16 * subgroup_index(), walk.end = job.end_key;
  start_walk(&h, &walk);
  take_new_rows(stage, &h, rows + job.row, job.row, &walk, &memory->walk, &memory->fresh);
  walk_keys(&h, &walk, &memory->walk);
  const Channel partials = channel_of(stage, PARTIALS_BUFFER), output = channel_of(stage, OUTPUT_BUFFER);
  workers_barrier();
  send_split(buffer_of(stage, SINKS_INPUT), h.kv_head, job.row, job.slot, rows[job.row].splits == 1, partials, output,
             memory);
  workers_barrier();
}

// A warp merges the 16 elements of a row from `first` on. Its eight lane groups take TURNS splits each.
#define DEFINE_MERGE(name, TURNS)                                                                                   \
  INLINE void name(global const float* sinks, int row, uint first, int first_slot, int splits, Channel partials,    \
                   Channel output) {                                                                                \
    const int g = subgroup_lane() / 4, t = subgroup_lane() % 4;                                                     \
    float4 parts[2 * TURNS], sum = 0.0f;                                                                            \
    RECEIVE(                                                                                                        \
        parts, 2 * TURNS, partials, i,                                                                              \
        partial_at(first_slot + min(i / 2 * 8 + g, splits - 1), first / D) + (i % 2 == 0 ? first % D + 4 * t : D)); \
    float top = -INFINITY, total = 0.0f;                                                                            \
    UNROLL                                                                                                          \
    for (int i = 1; i < 2 * TURNS; i += 2) {                                                                        \
      parts[i].x = as_float((as_uint(parts[i].x) & ~1u) | as_uint(parts[i].z) >> 31);                               \
      top = fmax(top, parts[i].x);                                                                                  \
    }                                                                                                               \
    top = fmax(top, subgroup_xor(top, 4)), top = fmax(top, subgroup_xor(top, 8));                                   \
    top = fmax(top, subgroup_xor(top, 16));                                                                         \
    UNROLL                                                                                                          \
    for (int i = 1; i < 2 * TURNS; i += 2) {                                                                        \
      const float weight = i / 2 * 8 + g < splits ? weight_of(parts[i].x, top) : 0.0f;                              \
      sum += weight * untagged(partials, parts[i - 1]), total += weight * untagged(partials, parts[i]).y;           \
    }                                                                                                               \
    send_merged(sinks, output, row, first, sum, top, total);                                                        \
  }

INLINE void send_merged(global const float* sinks, Channel output, int row, int first, float4 sum, float top,
                        float total) {
  UNROLL
  for (int mask = 4; mask < 32; mask *= 2) {
    sum += (float4)(subgroup_xor(sum.x, mask), subgroup_xor(sum.y, mask), subgroup_xor(sum.z, mask),
                    subgroup_xor(sum.w, mask));
    total += subgroup_xor(total, mask);
  }
  total = final_total_of(sinks, first / D, top, total);
  if (subgroup_lane() < 4)
    send4_to(output, row * HEADS * D + first + 4 * subgroup_lane(), sum * reciprocal_or_0(total));
}

DEFINE_MERGE(merge_few, 1)
DEFINE_MERGE(merge_some, 2)
DEFINE_MERGE(merge_many, CEIL_DIV(SPLITS, 8))

#define SLICES (HEADS * D / 16)

INLINE void run_attention(Stage stage, Residents place, global const int* step, local const RowKeys* rows,
                          local SplitMemory* memory) {
  const int slots = slot_count(rows);
  FOR_JOBS(job, place, KV_HEADS * slots) attend(stage, step, rows, job, memory);
  if (slots == ROWS) return;
  // From the other end, where work-groups are idle if any are.
  place.rank = place.size - 1 - place.rank;
  const Channel partials = channel_of(stage, PARTIALS_BUFFER), output = channel_of(stage, OUTPUT_BUFFER);
  global const float* sinks = buffer_of(stage, SINKS_INPUT);
  FOR_JOBS(job, place, CEIL_DIV(ROWS * SLICES, SUBGROUPS)) {
    const uint slice = job * SUBGROUPS + subgroup_index(), row = min(slice / SLICES, ROWS - 1u);
    const int splits = slice < ROWS * SLICES ? rows[row].splits : 1;
    if (SPLITS > 16 && splits > 16) {
      merge_many(sinks, row, slice % SLICES * 16, rows[row].first_slot, splits, partials, output);
    } else if (SPLITS > 8 && splits > 8) {
      merge_some(sinks, row, slice % SLICES * 16, rows[row].first_slot, splits, partials, output);
    } else if (splits > 1) {
      merge_few(sinks, row, slice % SLICES * 16, rows[row].first_slot, splits, partials, output);
    }
    workers_barrier();
  }
}
