// Fully connected for up to 8 rows on tensor cores. It reads 4- or 8-bit integer weights once.
//
// A work-group takes TILES tiles. Its warps take turns at chunks of 128 columns, each with DEPTH chunks of loads in
// flight, and meet only to add up. A warp scales its own chunk of x into f16's range and makes it the B operand, one
// column a row. The codes are the A operand as they are, read as subnormal f16: code * 2^-24, exactly. Scale and zero
// point are applied to each span's sum in f32:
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
  float4 x[ROWS], gamma[ROWS];
} Chunk;

INLINE bool has_block(int chunk, int block) { return BLOCKS % 2 == 0 || block == 0 || 2 * chunk + 1 < BLOCKS; }

// x comes first: it is in the cache, and is staged while the weights are still on their way.
INLINE void load_chunk(Chunk* loaded, int chunk, Cursor cursor, global const float* input, global const float* gamma) {
  UNROLL
  for (int i = 0; i < ROWS; ++i) {
    const uint k = 128 * chunk + 4 * (i * ROW_LANES + subgroup_lane() % ROW_LANES);
    loaded->x[i] = K % 128 == 0 ? *(global const float4*)(input + k) : load_four(input, k);
    loaded->gamma[i] = !HAS_NORM ? 1.0f : K % 128 == 0 ? *(global const float4*)(gamma + k) : load_four(gamma, k);
  }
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

// Leaves the chunk of x in `operand` as f16, and returns what undoes the scaling of this lane's row.
INLINE float stage_operand(Chunk* loaded, local uint2* operand, float* squares) {
  float largest = 0.0f;
  UNROLL
  for (int i = 0; i < ROWS; ++i) {
    *squares += dot(loaded->x[i], loaded->x[i]);
    loaded->x[i] *= loaded->gamma[i];
    largest = fmax(largest, largest_magnitude(loaded->x[i]));
  }
  if (ROWS == 1) largest = warp_largest(largest);
  UNROLL
  for (int mask = ROWS == 1 ? 0 : ROW_LANES / 2; mask > 0; mask /= 2)
    largest = fmax(largest, subgroup_xor(largest, mask));
  const int exponent = exponent_of(largest) - OPERAND_EXPONENT;
  const float even = power_of_two(-exponent), odd = even / ODD_FACTOR;
  subgroup_barrier();
  UNROLL
  for (int i = 0; i < ROWS; ++i) {
    const int quad = i * ROW_LANES + subgroup_lane() % ROW_LANES;
    const float4 v = loaded->x[i];
    // Two steps of a lane lie side by side, for one 16-byte read.
    operand[quad / 8 * 8 + quad % 4 * 2 + quad / 4 % 2] =
        (uint2)(pack_half2(v.x * even, v.z * even), pack_half2(v.y * odd, v.w * odd));
  }
  subgroup_barrier();
  return power_of_two(exponent);
}

INLINE void multiply_chunk(const Chunk* loaded, local const uint4* operand, float2 unscale, float4 sums[TILES]) {
  const uint4 ones = (uint4)((uint2)HALF_ONE, (uint2)(ODD_FACTOR == 16 ? HALF_SIXTEEN : HALF_ONE));
  uint2 b[8];
  UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint4 two_steps = operand[4 * i + subgroup_lane() % 4];
    b[2 * i] = two_steps.lo, b[2 * i + 1] = two_steps.hi;
  }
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
      sums[i] += (products[i] * 0x1p24f - zero.xxyy * x_sum) * scale.xxyy * unscale.xyxy;
    }
  }
}

KERNEL fc_gemv_mma(FC_ARGUMENTS) {
  // A row is 16 vectors; the padding spreads the rows over the banks.
  local uint4 operands[SUBGROUPS][ROWS][ROWS == 1 ? 16 : 20];
  local float2 partial[SUBGROUPS][ROWS][TILES * 8];
  local float partial_squares[SUBGROUPS][ROWS];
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
  if (finishes) addends = load_addends(bias, residual, first_row + r, n);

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
        const float own = stage_operand(ring + i, (local uint2*)operands[warp][staged_row], &squares);
        const float2 unscale = ROWS == 1 ? (float2)own
                                         : (float2)(subgroup_shuffle(own, 2 * t % ROWS * ROW_LANES),
                                                    subgroup_shuffle(own, (2 * t + 1) % ROWS * ROW_LANES));
        multiply_chunk(ring + i, operands[warp][g % ROWS], unscale, sums);
        if (DEPTH < TURNS && next < CHUNKS) load_chunk(ring + i, next, cursor, input, gamma);
      }
    }
  }

  UNROLL
  for (int i = 0; i < TILES; ++i) {
    if (2 * t < ROWS) partial[warp][2 * t][8 * i + g] = sums[i].xz;
    if (2 * t + 1 < ROWS) partial[warp][2 * t + 1][8 * i + g] = sums[i].yw;
  }
  if (HAS_NORM) {
    UNROLL
    for (int mask = ROW_LANES / 2; mask > 0; mask /= 2) squares += subgroup_xor(squares, mask);
    if (lane % ROW_LANES == 0) partial_squares[warp][staged_row] = squares;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (finishes) {
    float2 total = 0.0f;
    float total_squares = 0.0f;
    UNROLL
    for (int w = 0; w < SUBGROUPS; ++w)
      total += partial[w][r][pair], total_squares += HAS_NORM ? partial_squares[w][r] : 0;
    store_sums(y, first_row + r, n, total * norm_factor(total_squares), addends);
  }
}
