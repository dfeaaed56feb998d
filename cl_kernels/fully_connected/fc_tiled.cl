// The shape-agnostic fully connected kernel: any layout, any number of rows, all in f32.
//
// A work-group of SIDE x SIDE items computes a tile, each item ROW_VECTORS x OUTPUT_VECTORS blocks of 4 x 4 sums. Slabs
// of DEPTH columns are staged in local memory, the weights decompressed. It is double-buffered: the next slab is on its
// way into registers while one is multiplied. Constants: those three, and those of fc.h.
#define VECTOR 4
#include "fc_osv.h"

#define TILE_ROWS (4 * SIDE * ROW_VECTORS)
#define TILE_OUTPUTS (4 * SIDE * OUTPUT_VECTORS)
#define DEPTH 16
// An item stages so many runs of 4 columns of a row, and so many pairs of columns of 4 outputs.
#define INPUT_TURNS (TILE_ROWS * DEPTH / 4 / GROUP_SIZE)
#define WEIGHT_JOBS (TILE_OUTPUTS / 4 * DEPTH / 2)
#define WEIGHT_TURNS CEIL_DIV(WEIGHT_JOBS, GROUP_SIZE)

// Zeros from K on.
INLINE float4 load_run(global const float* row, int k) {
  if (K % 4 == 0) return K % DEPTH == 0 || k < K ? *(global const float4*)(row + k) : 0.0f;
  return (float4)(k < K ? row[k] : 0.0f, k + 1 < K ? row[k + 1] : 0.0f, k + 2 < K ? row[k + 2] : 0.0f,
                  k + 3 < K ? row[k + 3] : 0.0f);
}

// Outputs n to n + 3 of the matrix from row `first` on, in columns k and k + 1. Those past its edge repeat others.
#if W_LAYOUT == LAYOUT_OSV && !ODD_GROUPS

typedef struct {
  StoredPair codes;
  StoredTables tables;
} Fetched;

INLINE Fetched fetch_weights(global const uchar* weights, size_t first, int n, int k) {
  const size_t row = first + min(n, (N - 1) / 4 * 4);
  const uint column = K % DEPTH == 0 ? k : min(k, W_COLUMNS - 2);
  const Fetched fetched = {fetch_pair(codes_at(weights, row, 0) + (size_t)(column / 2) * PAIR_BYTES),
                           fetch_tables(weights, row, column)};
  return fetched;
}

INLINE Pair weights_in(Fetched fetched) {
  const float4 scale = scales_in(fetched.tables), offset = -zeros_in(fetched.tables) * scale;
  const Pair codes = decode_pair(fetched.codes), pair = {codes.even * scale + offset, codes.odd * scale + offset};
  return pair;
}

#else

typedef Pair Fetched;

INLINE Fetched fetch_weights(global const uchar* weights, size_t first, int n, int k) {
  Lanes columns[2];
  UNROLL
  for (int i = 0; i < 8; ++i)
    columns[i / 4].at[i % 4] = load_weight(weights, first + min(n + i % 4, N - 1), min(k + i / 4, K - 1));
  const Pair pair = {columns[0].all, columns[1].all};
  return pair;
}

INLINE Pair weights_in(Fetched fetched) { return fetched; }

#endif

#define INPUT_LINE(turn) (((turn)*GROUP_SIZE + item) / (DEPTH / 4))
#define WEIGHT_JOB(turn) (((turn)*GROUP_SIZE + item) % WEIGHT_JOBS)
#define JOB_QUAD(turn) (WEIGHT_JOB(turn) % (TILE_OUTPUTS / 4))
#define JOB_COLUMN(turn) (WEIGHT_JOB(turn) / (TILE_OUTPUTS / 4) * 2)

#define FETCH_SLAB(first_k)                                                                                   \
  do {                                                                                                        \
    if (HAS_NORM) next_gamma = load_run(gamma, (first_k) + run);                                              \
    UNROLL                                                                                                    \
    for (int i = 0; i < INPUT_TURNS; ++i) next_inputs[i] = load_run(own_rows[i], (first_k) + run);            \
    UNROLL                                                                                                    \
    for (int i = 0; i < WEIGHT_TURNS; ++i)                                                                    \
      next_weights[i] = fetch_weights(weights, matrix, first_n + 4 * JOB_QUAD(i), (first_k) + JOB_COLUMN(i)); \
  } while (0)

KERNEL fc_tiled(FC_ARGUMENTS) {
  local float4 inputs[2][DEPTH][TILE_ROWS / 4 + 1], slabs[2][DEPTH][TILE_OUTPUTS / 4];
  local float4 row_squares[TILE_ROWS];
  const uint item = get_local_id(0), run = item % (DEPTH / 4) * 4;
  // Neighbouring items share an address in both slabs, which lets local memory serve more of them at once.
  const uint across = item / 2 % 8 + item / 32 % (SIDE / 8) * 8,
             down = item % 2 + item / 16 % 2 * 2 + item / (4 * SIDE) * 4;
  // Tiles of rows vary fastest, so that the weights come from memory once.
  const uint group = get_group_id(0), row_tiles = CEIL_DIV((uint)rows, TILE_ROWS);
  const int first_row = group % row_tiles * TILE_ROWS, first_n = group / row_tiles * TILE_OUTPUTS;
  const int end = IS_IDLE(first_row) ? 0 : K;
  const size_t matrix = FIRST_WEIGHT_ROW(first_row);
  global const float* own_rows[INPUT_TURNS];
  float4 sums[4 * ROW_VECTORS][OUTPUT_VECTORS], next_inputs[INPUT_TURNS], next_gamma = 1.0f;
  float squares[INPUT_TURNS];
  Fetched next_weights[WEIGHT_TURNS];
  UNROLL
  for (int i = 0; i < INPUT_TURNS; ++i) own_rows[i] = INPUT_ROW(first_row + INPUT_LINE(i)), squares[i] = 0.0f;
  UNROLL
  for (int i = 0; i < 4 * ROW_VECTORS * OUTPUT_VECTORS; ++i) sums[i / OUTPUT_VECTORS][i % OUTPUT_VECTORS] = 0.0f;

  FETCH_SLAB(0);
  KEEP_LOOP
  for (int first_k = 0; first_k < end; first_k += DEPTH) {
    const int buffer = (uint)first_k / DEPTH % 2;
    UNROLL
    for (int i = 0; i < INPUT_TURNS; ++i) {
      const Lanes input = {next_inputs[i] * next_gamma};
      squares[i] += vector_sum(next_inputs[i] * next_inputs[i]);
      UNROLL
      for (int k = 0; k < 4; ++k) ((local float*)inputs[buffer][run + k])[INPUT_LINE(i)] = input.at[k];
    }
    UNROLL
    for (int i = 0; i < WEIGHT_TURNS; ++i) {
      const Pair pair = weights_in(next_weights[i]);
      const int k = JOB_COLUMN(i);
      if (WEIGHT_JOBS >= GROUP_SIZE || item < WEIGHT_JOBS) {
        slabs[buffer][k][JOB_QUAD(i)] = K % DEPTH == 0 || first_k + k < K ? pair.even : 0.0f;
        slabs[buffer][k + 1][JOB_QUAD(i)] = K % DEPTH == 0 || first_k + k + 1 < K ? pair.odd : 0.0f;
      }
    }
    if (first_k + DEPTH < K) FETCH_SLAB(first_k + DEPTH);
    barrier(CLK_LOCAL_MEM_FENCE);

    UNROLL
    for (int k = 0; k < DEPTH; ++k) {
      float4 w[OUTPUT_VECTORS];
      UNROLL
      for (int j = 0; j < OUTPUT_VECTORS; ++j) w[j] = slabs[buffer][k][j * SIDE + across];
      UNROLL
      for (int i = 0; i < ROW_VECTORS; ++i) {
        const Lanes input = {inputs[buffer][k][i * SIDE + down]};
        UNROLL
        for (int j = 0; j < 4 * OUTPUT_VECTORS; ++j) sums[4 * i + j % 4][j / 4] += input.at[j % 4] * w[j / 4];
      }
    }
  }

  if (HAS_NORM) {
    UNROLL
    for (int i = 0; i < INPUT_TURNS; ++i) ((local float*)row_squares)[i * GROUP_SIZE + item] = squares[i];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL
  for (int i = 0; i < 4 * ROW_VECTORS * OUTPUT_VECTORS; ++i) {
    const int r = i / OUTPUT_VECTORS, j = i % OUTPUT_VECTORS, line = (r / 4 * SIDE + down) * 4 + r % 4;
    const int n = first_n + (j * SIDE + across) * 4;
    const float4 result = sums[r][j] * norm_factor(HAS_NORM ? vector_sum(row_squares[line]) : 0.0f);
    FINISH_PAIR(first_row + line, n, result.lo);
    FINISH_PAIR(first_row + line, n + 2, result.hi);
  }
}
