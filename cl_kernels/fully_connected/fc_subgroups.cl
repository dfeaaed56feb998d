// Fully connected on sub-groups with block reads, for any number of rows. It reads an osv layout, in f32.
//
// Each element of a block read gives a lane VECTOR neighbouring outputs. So a line of the layout takes PARTS elements,
// or an element spans LINES lines, each with its own lanes. The activations are read once and passed from lane to lane.
// A work-group takes one tile and ROWS rows; its sub-groups take turns at the spans of K and are summed through local
// memory. Constants: ROWS, VECTOR, SPAN (a multiple of STEP), READS (the block reads wanted in a step), and perhaps
// CONVERTS_BYTES, SUBNORMAL_CODES and DOUBLE_BUFFERED.
#include "fc_osv.h"
#include "subgroup.h"

#define LINE_LANES (W_TILE / VECTOR)
#define PARTS CEIL_DIV(LINE_LANES, SUBGROUP_SIZE)
#define OUTPUTS (PARTS * VECTOR)
#define LINES CEIL_DIV(SUBGROUP_SIZE, LINE_LANES)
// The columns in a block read of 8 elements, and in a step, which has whole reads of the weights and the activations.
#define READ_COLUMNS (8 * LINES * LINE_COLUMNS / PARTS)
#define WANTED_STEP (READS * READ_COLUMNS)
#define STEP (WANTED_STEP < SUBGROUP_SIZE ? SUBGROUP_SIZE : WANTED_STEP > SPAN ? SPAN : WANTED_STEP)
#define STEP_READS (STEP / READ_COLUMNS)
// For one row it is cheaper to scale each span's sum than each weight.
#define SCALES_SUMS (ROWS == 1)
// Where registers allow, a step is loaded at the end of the one before, since compilers would put each load next to its
// use. With DOUBLE_BUFFERED it is loaded at the start of that one.
#ifdef CONVERTS_BYTES
#define LOADS_AHEAD (ROWS == 1 && W_BITS <= 8 && STEP_READS == 1)
#define EARLY_ADDENDS false
#else
#define LOADS_AHEAD (ROWS == 1 && W_BITS <= 8)
#define EARLY_ADDENDS (ROWS == 1 && GROUP_SIZE >= W_TILE / 2)
#endif
#define STEP_INPUTS (STEP / SUBGROUP_SIZE)

// One block read of the step from column k on.
INLINE uint8 read_eight(global const uchar* tile, uint k, int read) {
  global const uchar* p =
      tile + (size_t)(k / LINE_COLUMNS) * LINE_BYTES + read * READ_COLUMNS / LINE_COLUMNS * LINE_BYTES;
#if VECTOR * ELEMENT_BYTES == 4
  return block_read8((global const uint*)p);
#elif VECTOR * ELEMENT_BYTES == 2
  return convert_uint8(block_read8_ushort((global const ushort*)p));
#else
  return convert_uint8(block_read8_uchar(p));
#endif
}

INLINE float read_floats(global const float* p) { return as_float(block_read((global const uint*)p)); }

typedef struct {
  uint8 words[STEP_READS];
  float inputs[STEP_INPUTS], gammas[STEP_INPUTS];
} Step;

INLINE void load_ahead(Step* step, global const uchar* tile, global const float* input, global const float* gamma,
                       uint k) {
  UNROLL
  for (int i = 0; LOADS_AHEAD && i < STEP_INPUTS; ++i) {
    step->inputs[i] = read_floats(input + k + i * SUBGROUP_SIZE);
    step->gammas[i] = HAS_NORM ? read_floats(gamma + k + i * SUBGROUP_SIZE) : 1.0f;
  }
  UNROLL
  for (int read = 0; LOADS_AHEAD && read < STEP_READS; ++read) step->words[read] = read_eight(tile, k, read);
}

// Gives the lanes of each line the activations of that line's columns, in order.
INLINE float dealt(float input) {
  const int line = subgroup_lane() / LINE_LANES, place = subgroup_lane() % LINE_LANES;
  if (LINES == 1) return input;
  return subgroup_shuffle(input, (place / LINE_COLUMNS * LINES + line) * LINE_COLUMNS + place % LINE_COLUMNS);
}

// The activation that this lane's line has at `column` of the first line.
INLINE float input_at(const float* inputs, int column) {
  const int place = column % SUBGROUP_SIZE / (LINES * LINE_COLUMNS) * LINE_COLUMNS + column % LINE_COLUMNS;
  return cluster_get(inputs[column / SUBGROUP_SIZE], place, SUBGROUP_SIZE / LINES);
}

// Adds the products of a step's `element`-th word to the sums of all rows.
INLINE void add_element(float* sums, uint word, int element, float inputs[ROWS][STEP_INPUTS], const Lanes scale[PARTS],
                        const Lanes offset[PARTS]) {
  const int p = element % PARTS;
  UNROLL
  for (int nibble = 0; nibble < LINE_COLUMNS; ++nibble) {
    float w[VECTOR];
    UNROLL
    for (int v = 0; v < VECTOR; ++v) {
      const int at = 8 * ELEMENT_BYTES * v + 4 * nibble;
      w[v] = SCALES_SUMS ? summand_in(word, at) : code_in(word, at) * scale[p].at[v] + offset[p].at[v];
    }
    UNROLL
    for (int r = 0; r < ROWS; ++r) {
      const float input = input_at(inputs[r], element / PARTS * LINES * LINE_COLUMNS + nibble);
      UNROLL
      for (int v = 0; v < VECTOR; ++v) sums[r * OUTPUTS + p * VECTOR + v] += input * w[v];
    }
  }
}

KERNEL fc_subgroups(FC_ARGUMENTS) {
  local float partial[SUBGROUPS][ROWS][W_TILE], partial_squares[SUBGROUPS][ROWS];
  const int lane = subgroup_lane(), slice = uniform_subgroup_index(), own = lane % LINE_LANES * VECTOR;
  const int first_row = get_group_id(0) * ROWS, first_n = get_group_id(1) * W_TILE, end = IS_IDLE(first_row) ? 0 : K;
  const size_t n = FIRST_WEIGHT_ROW(first_row) + first_n;
  global const uchar* const tile = codes_at(weights, n, 0);
  // Intel's compiler keeps two copies of a vector that a loop carries, so these are single floats.
  float sums[ROWS * OUTPUTS] = {0.0f}, squares = 0.0f;

  Step ahead;
  StoredTables tables[PARTS];
#define FETCH_SPAN                                                                                                    \
  do {                                                                                                                \
    UNROLL                                                                                                            \
    for (int p = 0; p < PARTS; ++p) tables[p] = fetch_tables(weights, n + own + p * SUBGROUP_SIZE * VECTOR, first_k); \
    load_ahead(&ahead, tile, INPUT_ROW(first_row), gamma, first_k);                                                   \
  } while (0)
  int first_k = slice * SPAN;
  if (first_k < end) FETCH_SPAN;
  FETCH_ADDENDS(EARLY_ADDENDS && get_local_id(0) < W_TILE / 2, first_row, first_n + 2 * get_local_id(0));
  KEEP_LOOP
  while (first_k < end) {
    Lanes scale[PARTS], offset[PARTS];
    UNROLL
    for (int p = 0; p < PARTS; ++p) {
      scale[p].all = scales_in(tables[p]), offset[p].all = -zeros_in(tables[p]) * scale[p].all;
    }
    float unscaled[OUTPUTS] = {0.0f}, span_sum = 0.0f;

    KEEP_LOOP
    for (int step = 0;; ++step) {
      const uint k = first_k + step * STEP;
      const Step now = ahead;
      float inputs[ROWS][STEP_INPUTS], largest = 0.0f;
      UNROLL
      for (int i = 0; i < STEP_INPUTS; ++i) {
        const float g = !HAS_NORM ? 1.0f : LOADS_AHEAD ? now.gammas[i] : read_floats(gamma + k + i * SUBGROUP_SIZE);
        UNROLL
        for (int r = 0; r < ROWS; ++r) {
          const float given =
              LOADS_AHEAD ? now.inputs[i] : read_floats(INPUT_ROW(first_row + r) + k + i * SUBGROUP_SIZE);
          inputs[r][i] = dealt(given * g);
          if (ROWS == 1) squares += given * given, span_sum += given * g, largest = fmax(largest, fabs(given * g));
        }
      }
#ifdef DOUBLE_BUFFERED
      if (step + 1 < SPAN / STEP) {
        load_ahead(&ahead, tile, INPUT_ROW(first_row), gamma, k + STEP);
      } else if ((first_k += SUBGROUPS * SPAN) < end) {
        FETCH_SPAN;
      }
#endif
#ifdef SUBNORMAL_CODES
      const Boost boost = boost_for(subgroup_max(largest));
      UNROLL
      for (int i = 0; i < STEP_INPUTS; ++i) inputs[0][i] *= lane % 2 == 0 ? boost.inputs.x : boost.inputs.y;
      float boosted[OUTPUTS] = {0.0f};
#define STEP_SUMS boosted
#else
#define STEP_SUMS (SCALES_SUMS ? unscaled : sums)
#endif

      // Intel's compiler does not unroll a loop around this much code, and would then keep the sums in memory.
#define ELEMENT(read, i) add_element(STEP_SUMS, words.s##i, 8 * (read) + i, inputs, scale, offset)
#define READ(read)                                                                              \
  if (read < STEP_READS) {                                                                      \
    const uint8 words = LOADS_AHEAD ? now.words[read % STEP_READS] : read_eight(tile, k, read); \
    ELEMENT(read, 0), ELEMENT(read, 1), ELEMENT(read, 2), ELEMENT(read, 3);                     \
    ELEMENT(read, 4), ELEMENT(read, 5), ELEMENT(read, 6), ELEMENT(read, 7);                     \
  }
      READ(0);
      READ(1);
      READ(2);
      READ(3);
      READ(4);
      READ(5);
      READ(6);
      READ(7);
#ifdef SUBNORMAL_CODES
      UNROLL
      for (int i = 0; i < OUTPUTS; ++i) unscaled[i] += unboosted(boosted[i], i % VECTOR, boost);
#endif
      if (step + 1 == SPAN / STEP) break;
#ifndef DOUBLE_BUFFERED
      load_ahead(&ahead, tile, INPUT_ROW(first_row), gamma, k + STEP);
#endif
    }

    if (SCALES_SUMS) {
      span_sum = subgroup_sum(span_sum) * (1.0f / LINES);
      UNROLL
      for (int i = 0; i < OUTPUTS; ++i)
        sums[i] += unscaled[i] * scale[i / VECTOR].at[i % VECTOR] + span_sum * offset[i / VECTOR].at[i % VECTOR];
    }
#ifndef DOUBLE_BUFFERED
    first_k += SUBGROUPS * SPAN;
    if (first_k >= end) break;
    FETCH_SPAN;
#endif
  }

  UNROLL
  for (int i = 0; i < ROWS * OUTPUTS; ++i) {
    const int r = i / OUTPUTS, p = i / VECTOR % PARTS;
    float sum = sums[i];
    UNROLL
    for (int mask = LINE_LANES; mask < SUBGROUP_SIZE; mask *= 2) sum += subgroup_xor(sum, mask);
    if (lane < LINE_LANES) partial[slice][r][own + p * SUBGROUP_SIZE * VECTOR + i % VECTOR] = sum;
  }
  // Several rows have no registers to spare for their squares until now.
  KEEP_LOOP
  for (int r = 0; r < ROWS; ++r, squares = 0.0f) {
    KEEP_LOOP
    for (int k = slice * SUBGROUP_SIZE; HAS_NORM && ROWS > 1 && k < end; k += GROUP_SIZE) {
      const float given = read_floats(INPUT_ROW(first_row + r) + k);
      squares += given * given;
    }
    const float total = HAS_NORM ? subgroup_sum(squares) : 0.0f;
    if (lane == 0) partial_squares[slice][r] = total;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = get_local_id(0); i < ROWS * W_TILE / 2; i += GROUP_SIZE) {
    const int r = i / (W_TILE / 2), pair = i % (W_TILE / 2);
    float2 total = 0.0f;
    float total_squares = 0.0f;
    for (int s = 0; s < SUBGROUPS; ++s) total += vload2(pair, partial[s][r]), total_squares += partial_squares[s][r];
    FINISH_FETCHED_PAIR(EARLY_ADDENDS, first_row + r, first_n + 2 * pair, total * norm_factor(total_squares));
  }
}
