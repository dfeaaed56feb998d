// Fully connected for up to 8 rows on tensor cores. It reads 4- or 8-bit weights once.
//
// A work-group takes TILES tiles. Its warps take turns at chunks of 128 columns, each with DEPTH chunks of loads in
// flight, and meet only to add up. A warp scales its own chunk of x into f16's range and makes it the B operand, one
// column a row. The codes are the A operand as they are, read as subnormal f16: code * CODE_UNIT, exactly. Scale and
// zero point are applied to each span's sum in f32:
//
//   sum += scale * (codes . x - zero * (ones . x))
//
// Constants: ROWS (1, 2, 4 or 8), TILES, DEPTH, SPAN (16 to 128 columns that share a scale).
#include "fc_mma.h"

#define CHUNKS CEIL_DIV(BLOCKS, 2)
#define TURNS CEIL_DIV(CHUNKS, SUBGROUPS)
#define SPANS (128 / SPAN)
#define ROW_LANES (32 / ROWS)
#define HALF_ONE 0x3c003c00u
#define HALF_SIXTEEN 0x4c004c00u

typedef struct {
  uint words[2][TILES][BLOCK_WORDS];
  GroupBits groups[SPANS][TILES];
  float4 x[ROWS];
  // Of the chunk's columns from 4 * lane on.
  float4 gamma;
} Chunk;

// Eight rows are loaded as the B operand wants them. Fewer are spread over all lanes, and meet in local memory.
#define LOADS_FRAGMENTS (ROWS == 8)

// What a warp keeps in local memory, first for each chunk and then for the result.
typedef union {
  struct {
    float4 gamma[HAS_NORM && ROWS > 1 ? 32 : 1];
    // A row is 16 vectors; the padding spreads the rows over the banks.
    uint4 operand[LOADS_FRAGMENTS ? 1 : ROWS][LOADS_FRAGMENTS ? 1 : ROWS == 1 ? 16 : 20];
  } chunk;
  struct {
    float2 sums[ROWS][TILES * 8];
    float squares[ROWS];
  } result;
} WarpMemory;

INLINE int quad_of(int i) { return i * ROW_LANES + subgroup_lane() % ROW_LANES; }

INLINE float4 load_quad(global const float* row, uint k) {
  return K % 128 == 0 ? *(global const float4*)(row + k) : load_four(row, k);
}

INLINE bool has_block(int chunk, int block) { return BLOCKS % 2 == 0 || block == 0 || 2 * chunk + 1 < BLOCKS; }

// x comes first: it is in the cache, and is staged while the weights are still on their way.
INLINE void load_chunk(Chunk* loaded, int chunk, Cursor cursor, global const float* input, global const float* gamma) {
  UNROLL
  for (int i = 0; i < ROWS; ++i) loaded->x[i] = load_quad(input, 128 * chunk + 4 * quad_of(i));
  loaded->gamma = HAS_NORM ? load_quad(gamma, 128 * chunk + 4 * subgroup_lane()) : 1.0f;
  UNROLL
  for (int i = 0; i < TILES; i += TILES_TOGETHER) {
    UNROLL
    for (int block = 0; block < 2; ++block) {
      load_block(cursor, i, 2 * chunk + (has_block(chunk, block) ? block : 0), loaded->words[block] + i);
    }
  }
  UNROLL
  for (int i = 0; i < SPANS * TILES; ++i) {
    loaded->groups[i / TILES][i % TILES] = load_group_bits(cursor, i % TILES, 128 * chunk + i / TILES * SPAN);
  }
}

// Turns the chunk of x into the B operands of its eight steps, and returns what undoes the scaling of this lane's row.
INLINE float make_operands(Chunk* loaded, local WarpMemory* memory, uint2 b[8], float* squares) {
  const int lane = subgroup_lane();
  const bool shares_gamma = HAS_NORM && ROWS > 1;
  if (shares_gamma) {
    subgroup_barrier();
    memory->chunk.gamma[lane] = loaded->gamma;
    subgroup_barrier();
  }
  float largest = 0.0f;
  UNROLL
  for (int i = 0; i < ROWS; ++i) {
    *squares += dot(loaded->x[i], loaded->x[i]);
    loaded->x[i] *= shares_gamma ? memory->chunk.gamma[quad_of(i)] : loaded->gamma;
    largest = fmax(largest, largest_magnitude(loaded->x[i]));
  }
  if (ROWS == 1) largest = warp_largest(largest);
  UNROLL
  for (int mask = ROWS == 1 ? 0 : ROW_LANES / 2; mask > 0; mask /= 2)
    largest = fmax(largest, subgroup_xor(largest, mask));
  const int exponent = exponent_of(largest) - OPERAND_EXPONENT;
  const float even = power_of_two(-exponent), odd = even / ODD_FACTOR;
  UNROLL
  for (int i = 0; i < ROWS; ++i) {
    const float4 v = loaded->x[i];
    b[i] = (uint2)(pack_half2(v.x * even, v.z * even), pack_half2(v.y * odd, v.w * odd));
  }
#if !LOADS_FRAGMENTS
  subgroup_barrier();
  UNROLL
  for (int i = 0; i < ROWS; ++i) {
    // Two steps of a lane lie side by side, for one 16-byte read.
    const int quad = quad_of(i);
    ((local uint2*)memory->chunk.operand[lane / ROW_LANES])[quad / 8 * 8 + quad % 4 * 2 + quad / 4 % 2] = b[i];
  }
  subgroup_barrier();
  UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint4 two_steps = memory->chunk.operand[lane / 4 % ROWS][4 * i + lane % 4];
    b[2 * i] = two_steps.lo, b[2 * i + 1] = two_steps.hi;
  }
#endif
  return power_of_two(exponent);
}

INLINE void multiply_chunk(const Chunk* loaded, const uint2 b[8], float2 unscale, float4 sums[TILES]) {
  const uint4 ones = (uint4)((uint2)HALF_ONE, (uint2)(ODD_FACTOR == 16 ? HALF_SIXTEEN : HALF_ONE));
  UNROLL
  for (int span = 0; span < SPANS; ++span) {
    float4 x_sum = 0.0f, products[TILES];
    UNROLL
    for (int i = 0; i < TILES; ++i) products[i] = 0.0f;
    UNROLL
    for (int step = span * SPAN / 16; step < (span + 1) * SPAN / 16; ++step) {
      x_sum = mma(ones, b[step], x_sum);
      UNROLL
      for (int i = 0; i < TILES; ++i) {
        products[i] = mma(unpack_step(loaded->words[step / 4][i], step % 4, 0), b[step], products[i]);
      }
    }
    UNROLL
    for (int i = 0; i < TILES; ++i) {
      const float2 scale = scales_of(loaded->groups[span][i]), zero = zeros_of(loaded->groups[span][i]);
      sums[i] += (products[i] * (1.0f / CODE_UNIT) - zero.xxyy * x_sum) * scale.xxyy * unscale.xyxy;
    }
  }
}

KERNEL fc_gemv_mma(FC_ARGUMENTS) {
  local WarpMemory memory[SUBGROUPS];
  const int lane = subgroup_lane(), warp = subgroup_index(), g = lane / 4, t = lane % 4;
  const int first_row = get_group_id(1) * ROWS, staged_row = lane / ROW_LANES;
  const int first_tile = FIRST_TILE(get_group_id(0));
  const Cursor cursor = cursor_at(weights, FIRST_WEIGHT_ROW(first_row) + 16 * first_tile);
  global const float* input = INPUT_ROW(first_row + staged_row);

  Chunk ring[DEPTH];
  UNROLL
  for (int i = 0; i < DEPTH; ++i) {
    const int chunk = warp + i * SUBGROUPS;
    if ((i + 1) * SUBGROUPS <= CHUNKS || chunk < CHUNKS) load_chunk(ring + i, chunk, cursor, input, gamma);
  }

  // Each of the first items finishes one pair of outputs. Its addends are fetched now, behind the weights.
  const int item = get_local_id(0), pair = item % (TILES * 8), r = item / (TILES * 8);
  const int n = first_output(first_tile + pair / 8, pair % 8);
  const bool finishes = r < ROWS && first_row + r < rows && n < N && first_tile + pair / 8 >= get_group_id(0) * TILES;
  Addends addends;
  if (finishes) addends = ADDENDS_OF(first_row + r, n);

  float4 sums[TILES];
  float squares = 0.0f;
  UNROLL
  for (int i = 0; i < TILES; ++i) sums[i] = 0.0f;
  KEEP_LOOP
  for (int turn = 0; turn < TURNS; turn += DEPTH) {
    UNROLL
    for (int i = 0; i < DEPTH; ++i) {
      const int chunk = warp + (turn + i) * SUBGROUPS, next = chunk + DEPTH * SUBGROUPS;
      if (CHUNKS % (DEPTH * SUBGROUPS) == 0 || chunk < CHUNKS) {
        uint2 b[8];
        const float own = make_operands(ring + i, memory + warp, b, &squares);
        const float2 unscale = ROWS == 1 ? (float2)own
                                         : (float2)(subgroup_shuffle(own, 2 * t % ROWS * ROW_LANES),
                                                    subgroup_shuffle(own, (2 * t + 1) % ROWS * ROW_LANES));
        multiply_chunk(ring + i, b, unscale, sums);
        if (DEPTH < TURNS && next < CHUNKS) load_chunk(ring + i, next, cursor, input, gamma);
      }
    }
  }

  subgroup_barrier();
  UNROLL
  for (int i = 0; i < TILES; ++i) {
    if (2 * t < ROWS) memory[warp].result.sums[2 * t][8 * i + g] = sums[i].xz;
    if (2 * t + 1 < ROWS) memory[warp].result.sums[2 * t + 1][8 * i + g] = sums[i].yw;
  }
  if (HAS_NORM) {
    UNROLL
    for (int mask = ROW_LANES / 2; mask > 0; mask /= 2) squares += subgroup_xor(squares, mask);
    if (lane % ROW_LANES == 0) memory[warp].result.squares[staged_row] = squares;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (finishes) {
    float2 total = 0.0f;
    float total_squares = 0.0f;
    UNROLL
    for (int w = 0; w < SUBGROUPS; ++w)
      total += memory[w].result.sums[r][pair], total_squares += HAS_NORM ? memory[w].result.squares[r] : 0;
    store_sums(y, first_row + r, n, total * norm_factor(total_squares), addends);
  }
}
