// A stage of products. This is the body of a macro, which makes these functions for each KIND of product, so that the
// counts of their loops are constants from the start and the arrays stay in registers. M is the kind's Matrix.

// A warp's columns of x as B operands, for each unit in fixed point and for each vector in tf32.
typedef struct {
  uint2 digits[MOST_DIGITS];
  SpanScale scales[MOST_PARTS];
  uint4 vectors[MOST_TF32_VECTORS];
} Operand_##KIND;

INLINE void keep_part_##KIND(Operand_##KIND* operand, Job job, int part, const float4* x) {
  const int slot = subgroup_lane() / 8, t = subgroup_lane() % 4, units = units_of_span(M);
  float largest = largest_of_vector(x[0]);
  UNROLL
  for (int u = 1; u < units_of_span(M); ++u) largest = larger_magnitude(largest, largest_of_vector(x[u]));
  const float step = step_of_slot(largest), inverse = native_recip(step);
  int4 sum = 0;
  UNROLL
  for (int u = 0; u < units_of_span(M); ++u) {
    const uint2 digits = digits_of(x[u], inverse);
    sum = mma_bytes(ones_for(M), digits, sum);
    UNROLL
    for (int span = 0; span < spans_of_set(M); ++span)
      operand->digits[(part * spans_of_set(M) + span) * units + u] = slot / rows_of_pass(M) == span ? digits : 0;
  }
  const float unit = subgroup_shuffle(step, 8 * t) * code_unit(M);
  operand->scales[part] = (SpanScale){unit, join_digits(sum).x};
}

// Waits for the job's columns of x, in_flight vectors at a time.
INLINE void receive_x_##KIND(Operand_##KIND* operand, Job job, Channel input, global const float* gamma,
                             local ProductMemory* memory) {
  const int vectors = part_count(M) * units_of_span(M);
  const int first_row = first_row_of_lane(M, job), first_column = first_column_of_lane(M, job);
  Channel own = input;
  own.at += first_row * M->k + first_column, gamma += first_column;
  float squares[2] = {0.0f, 0.0f};
  UNROLL
  for (int first = 0; first < vectors; first += M->in_flight) {
    float4 x[MOST_IN_FLIGHT], gammas[MOST_IN_FLIGHT];
    UNROLL
    for (int i = 0; i < M->in_flight; ++i) {
      // The passes of a set share their columns.
      const int vector = first + i - (first + i) / units_of_span(M) % passes_of(M) * units_of_span(M);
      if (vector >= first && vector < first + i) {
        gammas[i] = gammas[vector - first];
      } else {
        const bool loads = M->epsilon >= 0.0f && has_column(M, job, vector);
        gammas[i] = loads ? *(global const float4*)(gamma + column_distance(M, vector)) : 1.0f;
      }
    }
    // Waiting on one word first costs a trip, but spares the L2 cache, which would be asked for all of x again and
    // again.
    if (first == 0 && 4 * M->rows * M->range > POLLED_BYTES) {
      const int column = min(piece_start(M, job, 0) + (int)get_group_id(0) % 8 * 8, job.end_column - 1);
      word_together(input, (M->copies_of_row > 0 ? first_row : 0) * M->k + column, ~input.tag);
    }
    RECEIVE_IF(has_vector(M, job, first + i), x, M->in_flight, own, i, x_distance(M, first + i));
    UNROLL
    for (int i = 0; i < M->in_flight; ++i) {
      const int index = first + i, part = index / units_of_span(M);
      if (index >= vectors) continue;
      squares[part % passes_of(M)] += dot(x[i], x[i]);
      x[i] *= gammas[i];
      if (M->fixed) {
        x[i] = paired_for_codes(M, x[i]);
        if ((index + 1) % units_of_span(M) == 0) keep_part_##KIND(operand, job, part, x + i + 1 - units_of_span(M));
      } else {
        operand->vectors[index] = vector_to_tf32(x[i]);
      }
    }
  }
  UNROLL
  for (int pass = 0; pass < passes_of(M); ++pass) {
    if (M->epsilon >= 0.0f) store_squares(M, memory, pass, squares[pass]);
  }
}

// Adds this lane's share of a tile of the round to `sums`, which has an entry for each pass.
INLINE void multiply_fixed_##KIND(const Operand_##KIND* operand, Job job, local const uchar* round, int tile, int turn,
                                  float2* sums) {
  const int start = job.first_column + turn * stretch_of(M);
  const bool by_parity = pairs_codes(M) && units_of_set(M) >= 8 && passes_of(M) == 1;
  // An instruction waits for the one before it in its chain.
  const int chains = !by_parity && M->round_tiles * passes_of(M) == 1 && units_of_set(M) >= 8 ? 2 : 1;
  UNROLL
  for (int set = 0; set < sets_of_piece(M); ++set) {
    // The ring holds anything where the matrix has no columns, so an empty slot takes the round's first group.
    const int column = piece_start(M, job, turn) + span_in(M, part_of(M, turn, set, 0), subgroup_lane() % 4);
    const int group = is_filled(M, job, part_of(M, turn, set, 0)) ? group_in_round(M, start, column) : 0;
    const float2 scales = read_scales(M, round, tile, group), zeros = fixed_zeros(M, round, tile, group);
    int4 products[2] = {0, 0};
    UNROLL
    for (int u = 0; u < units_of_set(M); ++u) {
      const int unit = set * units_of_set(M) + u;
      if (32 * unit >= M->piece) continue;
      if (by_parity) {
        const int column = subgroup_index() * M->piece + 32 * unit, at = part_of(M, turn, set, 0) * units_of_set(M) + u;
        if (u % 2 == 0)
          multiply_by_parity(M, round, tile, column, operand->digits[at], operand->digits[at + 1], products);
        continue;
      }
      const uint4 a = read_codes(M, round, tile, subgroup_index() * M->piece + 32 * unit, unit % 2);
      UNROLL
      for (int pass = 0; pass < passes_of(M); ++pass) {
        const uint2 b = operand->digits[part_of(M, turn, set, pass) * units_of_set(M) + u];
        products[pass + u % chains] = mma_bytes(a, b, products[pass + u % chains]);
      }
    }
    if (chains == 2 || by_parity) products[0] = products[0] * (by_parity ? 16 : 1) + products[1];
    UNROLL
    for (int pass = 0; pass < passes_of(M); ++pass)
      sums[pass] += scale_sums(products[pass], operand->scales[part_of(M, turn, set, pass)], scales, zeros);
  }
}

INLINE void multiply_tf32_##KIND(const Operand_##KIND* operand, Job job, local const uchar* round, int tile, int turn,
                                 float2* sums) {
  const int start = job.first_column + turn * stretch_of(M), g = subgroup_lane() / 4;
  const float code_value = own_code_value(M);
  float4 products[2] = {0.0f, 0.0f};
  UNROLL
  for (int unit = 0; unit < M->piece / 32; ++unit) {
    const int column = subgroup_index() * M->piece + 32 * unit, set = unit / units_of_set(M);
    // The ring holds anything where the matrix has no columns.
    if (start + column >= job.end_column) continue;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int step = i / 2, pair = i % 2, group = group_in_round(M, start, start + column + 16 * step);
      const uint4 a = read_weights(M, round, tile, column, unit % 2, step, pair, group, code_value);
      const bool own = g % 2 == step && g / 2 / rows_of_pass(M) == unit / units_of_span(M) % spans_of_set(M);
      UNROLL
      for (int pass = 0; pass < passes_of(M); ++pass) {
        const uint4 x = operand->vectors[part_of(M, turn, set, pass) * units_of_span(M) + unit % units_of_span(M)];
        products[pass] = mma_tf32(a, own ? pair == 0 ? x.lo : x.hi : 0, products[pass]);
      }
    }
  }
  UNROLL
  for (int pass = 0; pass < passes_of(M); ++pass) sums[pass] += products[pass].even + products[pass].odd;
}

// Multiplies the rounds of the tiles from `first` on, and leaves their sums in `sheets`. Past the job's
// end it multiplies stale codes, whose sums nobody reads.
INLINE void multiply_tiles_##KIND(const Operand_##KIND* operand, Job job, global const uchar* weights, int expert,
                                  int first, local Ring* ring, RingPosition* position, local float2 (*sheets)[32]) {
  float2 sums[MOST_ROUND_TILES][2];
  UNROLL
  for (int tile = 0; tile < M->round_tiles; ++tile) sums[tile][0] = sums[tile][1] = 0.0f;
  UNROLL
  for (int turn = 0; turn < M->turns; ++turn) {
    local const uchar* round = await_round(ring, position, M, weights, patch_of(M, job, expert, first, turn));
    UNROLL
    for (int tile = 0; tile < M->round_tiles; ++tile) {
      if (job.first_column + turn * stretch_of(M) >= job.end_column && M->turns > 1) continue;
      if (M->fixed) {
        multiply_fixed_##KIND(operand, job, round, tile, turn, sums[tile]);
      } else {
        multiply_tf32_##KIND(operand, job, round, tile, turn, sums[tile]);
      }
    }
    release_round(ring, position);
  }
  UNROLL
  for (int i = 0; i < M->round_tiles * passes_of(M); ++i)
    sheets[i][subgroup_lane()] = sums[i / passes_of(M)][i % passes_of(M)];
}

// Where K is split, these jobs follow all of the stage's others, so that none waits for a later one.
INLINE void add_splits_##KIND(Stage stage, Residents place, local const Routing* routing) {
  FOR_JOBS(number, place, CEIL_DIV(pair_count(M), WORKERS)) {
    const Channel partials = channel_of(stage, PARTIALS_BUFFER), residual = channel_of(stage, RESIDUAL_INPUT);
    const Channel output = channel_of(stage, OUTPUT_BUFFER);
    const uint index = number * WORKERS + get_local_id(0);
    const Pair bare = {index < pair_count(M), index / pairs_of_row(M), index % pairs_of_row(M) * 2};
    const Pair pair = with_addends(M, bare, buffer_of(stage, BIAS_INPUT), residual, routing);
    float4 parts[MOST_SPLITS], sums = 0.0f;
    RECEIVE_IF(pair.exists, parts, M->splits, partials, i, partial_index(M, pair, i));
    const float2 addend = residual_of(M, pair, residual);
    UNROLL
    for (int i = 0; i < M->splits; ++i) sums += untagged(partials, parts[i]);
    if (pair.exists) finish_pair(KIND, pair, sums, addend, output);
    workers_barrier();
  }
}

INLINE void run_product_##KIND(Stage stage, int index, Residents place, local Ring* ring, RingPosition* position,
                               local const Routing* routing, local ProductMemory* memory) {
  FOR_JOBS(number, place, job_count(M)) {
    const Job job = job_at(M, number);
    const Channel residual = channel_of(stage, RESIDUAL_INPUT),
                  output = channel_of(stage, M->splits > 1 ? PARTIALS_BUFFER : OUTPUT_BUFFER);
    global const float* bias = buffer_of(stage, BIAS_INPUT);
    global const uchar* weights = INLINE_PTX ? 0 : buffer_of(stage, WEIGHTS_INPUT);
    Pair pair = pair_in_batch(M, job, job.first_tile);
    if (M->splits == 1) pair = with_addends(M, pair, bias, residual, routing);
    Operand_##KIND operand;
    receive_x_##KIND(&operand, job, channel_of(stage, X_INPUT), buffer_of(stage, GAMMA_INPUT), memory);
    if (get_local_id(0) == 0) ring->begun = index;
    int buffer = 0;
    KEEP_LOOP
    for (int first = job.first_tile; first < job.end_tile; first += M->batch_tiles, buffer ^= 1) {
      if (M->job_tiles > M->batch_tiles && first > job.first_tile) {
        pair = pair_in_batch(M, job, first);
        if (M->splits == 1) pair = with_addends(M, pair, bias, residual, routing);
      }
      KEEP_LOOP
      for (int tile = first; tile < min(first + M->batch_tiles, job.end_tile); tile += M->round_tiles) {
        multiply_tiles_##KIND(&operand, job, weights, expert_of(M, job, routing), tile, ring, position,
                              memory->sums[buffer][subgroup_index()] + (tile - first) * passes_of(M));
      }
      const float2 addend = M->splits == 1 ? residual_of(M, pair, residual) : 0.0f;
      workers_barrier();
      const float4 sums = gather_sums(M, memory, buffer);
      if (pair.exists && M->splits > 1) send4_to(output, partial_index(M, pair, job.split), sums);
      if (pair.exists && M->splits == 1) finish_pair(KIND, pair, sums, addend, output);
    }
    workers_barrier();
  }
  // From the other end, where work-groups are idle if any are.
  if (M->splits > 1) add_splits_##KIND(stage, (Residents){place.size - 1 - place.rank, place.size}, routing);
}
