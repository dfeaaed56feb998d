// The k extremes of each tile of the middle axis of [outer][size][inner], in order, for types of up to 32 bits.
//
// A work-group takes one tile of GROUP_SIZE * ITEMS elements, and stores up to `keep` of them from position
// tile * keep of [outer][new_size][inner]. Each element becomes a key that differs from all others, and is higher the
// earlier it belongs. The k-th highest among the maxima of some buckets is a bound that k keys reach, and seldom many
// more, so only those are sorted. With `sources` the elements carry those positions; with BY_POSITION they are ordered
// by them alone. Constants: TYPE, INDEX_TYPE, ITEMS, LARGEST, and FLOATING or SIGNED for such a type.
#include "common.h"

#define TILE (GROUP_SIZE * ITEMS)
// Up to this many keys, comparing all pairs is quicker than a sorting network's barriers.
#define MOST_COUNTED (GROUP_SIZE < 256 ? GROUP_SIZE : 256)

// NaN comes first in both modes, and -0 ties with 0.
INLINE uint order_of(STORED(TYPE) element) {
#if defined(FLOATING)
  const uint bits = as_uint(WIDEN(TYPE, element)), magnitude = bits & 0x7fffffffu;
  if (magnitude > 0x7f800000u) return UINT_MAX;
  const uint rising = bits >> 31 ? 0x80000000u - magnitude : 0x80000000u + magnitude;
#elif defined(SIGNED)
  const uint rising = (uint)(int)WIDEN(TYPE, element) ^ 0x80000000u;
#else
  const uint rising = WIDEN(TYPE, element);
#endif
  return LARGEST ? rising : ~rising;
}

// Sorts up to MOST_COUNTED different keys by counting those above each. Several items share one key's comparisons.
INLINE void sort_by_counting(local ulong* list, int count, local int* ranks) {
  const int item = get_local_id(0), bits = 32 - clz(max(count, 1) - 1), own = item & ((1 << bits) - 1);
  if (item < count) ranks[item] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  const ulong key = own < count ? list[own] : ULONG_MAX;
  int above = 0;
  for (int other = item >> bits; other < count; other += GROUP_SIZE >> bits) above += list[other] > key;
  if (above > 0) atomic_add(ranks + own, above);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item < count) list[ranks[item]] = key;
}

// A bitonic sort of a power of two of keys.
INLINE void sort_by_network(local ulong* list, int count) {
  int width = 2, step = 1;
  do {
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int pair = get_local_id(0); 2 * pair < count; pair += GROUP_SIZE) {
      const int low = 2 * pair - (pair & (step - 1));
      const ulong a = list[low], b = list[low + step];
      if ((a < b) == ((low & width) == 0)) list[low] = b, list[low + step] = a;
    }
    step = step > 1 ? step / 2 : (width *= 2) / 2;
  } while (width <= count);
  barrier(CLK_LOCAL_MEM_FENCE);
}

// The highest first. All items give the same `count`. Both sorts run, one of them on nothing, so that no barrier lies
// in a branch.
INLINE void sort(local ulong* list, int count, local int* ranks) {
  const int padded = count > MOST_COUNTED ? 1 << (32 - clz(count - 1)) : 0;
  for (int i = count + get_local_id(0); i < padded; i += GROUP_SIZE) list[i] = 0;
  sort_by_counting(list, padded > 0 ? 0 : count, ranks);
  sort_by_network(list, padded);
}

// `buckets` is a power of two from `keep` to TILE, or 0 where no bound would pay.
KERNEL top_k_tiles(global const STORED(TYPE) * restrict x, global const STORED(INDEX_TYPE) * restrict sources,
                   global STORED(TYPE) * restrict values, global STORED(INDEX_TYPE) * restrict positions, long size,
                   long inner, long new_size, int keep, int buckets) {
  local ulong list[TILE];
  local int ranks[MOST_COUNTED], listed;
  const int item = get_local_id(0);
  const uint tiles = CEIL_DIV(size, TILE), columns = inner, group = get_group_id(0);
  const long column = group % columns, tile = group / columns % tiles, line = group / columns / tiles;
  const long start = (line * size + tile * TILE) * inner + column;
  const int count = min(size - tile * TILE, (long)TILE);

  // Keys below TILE stand for no element.
  ulong keys[ITEMS];
  UNROLL
  for (int e = 0; e < ITEMS; ++e) {
    const int i = e * GROUP_SIZE + item;
#ifdef BY_POSITION
    const uint order = ~(uint)sources[start + min(i, count - 1) * inner];
#else
    const uint order = order_of(x[start + min(i, count - 1) * inner]);
#endif
    keys[e] = i < count ? upsample(order, ~(uint)i) : i;
  }
  // An item's keys fill one bucket or several, and then items join theirs until few enough are left.
  const int span = buckets > GROUP_SIZE ? TILE / buckets : ITEMS;
  int place = item;
  ulong highest = 0;
  UNROLL
  for (int e = 0; e < ITEMS; ++e) {
    highest = max(highest, keys[e]);
    if (((e + 1) & (span - 1)) == 0) list[place] = highest, place += GROUP_SIZE, highest = 0;
  }
  if (item == 0) listed = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item < buckets) {
    for (int i = item; i < GROUP_SIZE; i += buckets) highest = max(highest, list[i]);
    list[item] = highest;
  }
  sort(list, buckets, ranks);
  const ulong bound = max(buckets > 0 ? list[keep - 1] : 0, (ulong)TILE);
  barrier(CLK_LOCAL_MEM_FENCE);

  UNROLL
  for (int e = 0; e < ITEMS; ++e) {
    if (keys[e] >= bound) list[atomic_inc(&listed)] = keys[e];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  sort(list, listed, ranks);

  for (int rank = item; rank < min(keep, count); rank += GROUP_SIZE) {
    const uint i = ~(uint)list[rank];
    const long from = start + i * inner, to = (line * new_size + tile * keep + rank) * inner + column;
    if (values) values[to] = x[from];
    positions[to] = sources ? sources[from] : tile * TILE + i;
  }
}
