// Fully connected for one or a few rows on any GPU. It reads an osv layout once, in f32.
//
// A work-group takes one tile of W_TILE outputs. Its items are COLUMNS wide, with VECTOR outputs each, and SLICES deep:
// the slices take turns at K, SPAN columns each, and are summed through local memory. A team of TEAM slices interleaves
// its pairs of columns, so that it loads whole cache lines. Constants: ROWS, SPAN, TEAM, VECTOR, and perhaps
// SUBNORMAL_CODES.
#include "fc_osv.h"

#define COLUMNS (W_TILE / VECTOR)
#define SLICES (GROUP_SIZE / COLUMNS)
#define FOLDS (GROUP_SIZE / W_TILE)
// For one row it is cheaper to scale each span's sum than each weight.
#define SCALES_SUMS (ROWS == 1 && !ODD_GROUPS)

// The columns from first_k at which this item's pairs of a span start.
#define FOR_OWN_PAIRS(i)                          \
  UNROLL                                          \
  for (int i = 0; i < SPAN * TEAM; i += 2 * TEAM) \
    if (K % (SPAN * TEAM) == 0 || first_k + i < K)

// k is even.
INLINE float2 load_two(global const float* row, int k) {
  return K % 2 == 0 ? *(global const float2*)(row + k) : (float2)(row[k], k + 1 < K ? row[k + 1] : 0.0f);
}

INLINE void add_pair(Lanes* sums, StoredPair stored, float2 input) {
  UNROLL
  for (int v = 0; v < VECTOR; ++v) {
    const int word = v * ELEMENT_BYTES / 4, at = v * ELEMENT_BYTES % 4 * 8;
    sums->at[v] += input.x * summand_in(stored.lines[0].at[word], at);
    sums->at[v] += input.y * summand_in(stored.lines[1 / LINE_COLUMNS].at[word], at + 4 * (LINE_COLUMNS - 1));
  }
}

KERNEL fc_portable(FC_ARGUMENTS) {
  local floatv partial[SLICES][COLUMNS];
  local float partial_squares[SLICES], folded[FOLDS][W_TILE], folded_squares[FOLDS];
  const int item = get_local_id(0), column = item % COLUMNS, slice = item / COLUMNS;
  const int first_n = get_group_id(0) * W_TILE, first_row = get_group_id(1) * ROWS, end = IS_IDLE(first_row) ? 0 : K;
  const size_t n = FIRST_WEIGHT_ROW(first_row) + first_n + column * VECTOR;
  global const uchar* const tile = codes_at(weights, n, 0);
  floatv sums[ROWS];
  float squares[ROWS];
  UNROLL
  for (int r = 0; r < ROWS; ++r) sums[r] = 0.0f, squares[r] = 0.0f;

  // A span is loaded at the end of the turn before. Within a turn, compilers would put each load next to its use.
  StoredPair stored[SPAN / 2];
  StoredTables tables;
#define FETCH_SPAN                                                                                             \
  do {                                                                                                         \
    FOR_OWN_PAIRS(i)                                                                                           \
    stored[i / (2 * TEAM)] = fetch_pair(tile + (size_t)((uint)first_k / 2) * PAIR_BYTES + i / 2 * PAIR_BYTES); \
    tables = fetch_tables(weights, n, first_k);                                                                \
  } while (0)
  int first_k = slice / TEAM * TEAM * SPAN + slice % TEAM * 2;
  if (first_k < end) FETCH_SPAN;
  FETCH_ADDENDS(ROWS == 1 && item < W_TILE / 2, first_row, first_n + 2 * item);
  KEEP_LOOP
  while (first_k < end) {
    const floatv scale = scales_in(tables), zero = zeros_in(tables);
#if SCALES_SUMS
    float2 inputs[SPAN / 2];
    float span_sum = 0.0f, magnitude = 0.0f;
    FOR_OWN_PAIRS(i) {
      const float2 given = load_two(INPUT_ROW(first_row), first_k + i);
      const float2 input = inputs[i / (2 * TEAM)] = given * (HAS_NORM ? load_two(gamma, first_k + i) : 1.0f);
      squares[0] += given.x * given.x, squares[0] += given.y * given.y;
      span_sum += input.x + input.y, magnitude += fabs(input.x) + fabs(input.y);
    }
    const Boost boost = boost_for(magnitude);
    Lanes span = {0.0f};
    FOR_OWN_PAIRS(i) add_pair(&span, stored[i / (2 * TEAM)], inputs[i / (2 * TEAM)] * boost.inputs);
    UNROLL
    for (int v = 0; v < VECTOR; ++v) span.at[v] = unboosted(span.at[v], v, boost);
    sums[0] += (span.all - span_sum * zero) * scale;
#else
    const floatv offset = -zero * scale, odd_scale = ODD_GROUPS ? load_scales(weights, n, first_k + 1) : scale;
    const floatv odd_offset = ODD_GROUPS ? -load_zeros(weights, n, first_k + 1) * odd_scale : offset;
    FOR_OWN_PAIRS(i) {
      const Pair pair = decode_pair(stored[i / (2 * TEAM)]);
      const float2 g = HAS_NORM ? load_two(gamma, first_k + i) : 1.0f;
      UNROLL
      for (int r = 0; r < ROWS; ++r) {
        const float2 given = load_two(INPUT_ROW(first_row + r), first_k + i), input = given * g;
        squares[r] += given.x * given.x, squares[r] += given.y * given.y;
        sums[r] += input.x * (pair.even * scale + offset), sums[r] += input.y * (pair.odd * odd_scale + odd_offset);
      }
    }
#endif
    first_k += SLICES * SPAN;
    if (first_k >= end) break;
    FETCH_SPAN;
  }

  UNROLL
  for (int r = 0; r < ROWS; ++r) {
    partial[slice][column] = sums[r];
    if (column == 0) partial_squares[slice] = squares[r];
    barrier(CLK_LOCAL_MEM_FENCE);
    float own = 0.0f, own_squares = 0.0f;
    UNROLL
    for (int i = 0; i < VECTOR; ++i)
      own += ((local float*)partial)[i * GROUP_SIZE + item], own_squares += partial_squares[i * FOLDS + item / W_TILE];
    folded[item / W_TILE][item % W_TILE] = own;
    if (item % W_TILE == 0) folded_squares[item / W_TILE] = own_squares;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < W_TILE / 2) {
      float2 total = 0.0f;
      float total_squares = 0.0f;
      for (int f = 0; f < FOLDS; ++f) total += vload2(item, folded[f]), total_squares += folded_squares[f];
      FINISH_FETCHED_PAIR(ROWS == 1, first_row + r, first_n + 2 * item, total * norm_factor(total_squares));
    }
  }
}
