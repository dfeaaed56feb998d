// Shares the keys of all decoding sequences among a KV head's work-groups, so that sequences of unequal lengths take
// equally long. The lengths are known on the device only, so each warp works the shares out, a lane for each sequence.
//
// There are geometry.decoding sequences. geometry.slots work-groups of a head run at once, and the launch has at least
// two for each sequence. No sequence gets more than SPLITS.
#pragma once
#include "attention.h"
#include "mma.h"

// An entry that only fills the step up still has its zeros written, so it counts as one granule.
INLINE int granules_of(const Head* h, global const int* step, int index, int granule) {
  if (index >= h->geometry.decoding) return 0;
  const Head own = with_sequence(*h, step, sequence_at(step, index));
  return max(own.queries, CEIL_DIV(end_key(&own, 0) - first_tile(&own, 0), granule));
}

INLINE int splits_of(int granules, int share) { return min((uint)SPLITS, CEIL_DIV((uint)granules, (uint)share)); }

// The granules for one work-group: an even share, or a little more where rounding would take too many work-groups.
INLINE int fair_share(const Head* h, global const int* step, int granule) {
  int all = 0;
  for (int first = 0; first < h->geometry.decoding; first += 32)
    all += granules_of(h, step, first + subgroup_lane(), granule);
  for (int share = max(1, CEIL_DIV(warp_sum(all), h->geometry.slots));; share += CEIL_DIV(share, 8)) {
    int splits = 0;
    for (int first = 0; first < h->geometry.decoding; first += 32)
      splits += splits_of(granules_of(h, step, first + subgroup_lane(), granule), share);
    if (warp_sum(splits) <= (int)get_num_groups(0)) return share;
  }
}

// Finds this work-group's sequence, and its split of the keys in multiples of `granule`. False if it has none.
INLINE bool find_share(Head* h, global const int* step, int granule, Split* split) {
  const int share = fair_share(h, step, granule), number = get_group_id(0), lane = subgroup_lane();
  int before = 0;
  for (int first = 0; first < h->geometry.decoding; first += 32) {
    const int granules = granules_of(h, step, first + lane, granule), splits = splits_of(granules, share);
    int end = splits;
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const int lower = as_int(subgroup_shuffle(as_float(end), (lane - distance) & 31));
      if (lane >= distance) end += lower;
    }
    end += before;
    const int owner = warp_sum(end <= number);
    if (owner < 32) {
      split->count = subgroup_get(splits, owner);
      split->index = number - (subgroup_get(end, owner) - split->count);
      *h = with_sequence(*h, step, sequence_at(step, first + owner));
      h->sequence = first + owner;
      h->first_partial = h->kv_head * get_num_groups(0) + number - split->index;
      const int keys = CEIL_DIV(subgroup_get(granules, owner), (uint)split->count) * granule;
      split->first = first_tile(h, 0) + split->index * keys, split->end = min(end_key(h, 0), split->first + keys);
      // Only where SPLITS is the limit can the last splits be left without keys.
      split->count = max(1, CEIL_DIV(end_key(h, 0) - first_tile(h, 0), keys));
      return split->index < split->count;
    }
    before = subgroup_get(end, 31);
  }
  return false;
}
