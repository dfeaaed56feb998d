// The delta rule with the state in registers, CHUNK tokens at a time. With a CHUNK of 1 it is the kernel for decoding.
//
// The columns of a head's state do not depend on each other, so a work-group takes COLUMNS of them through the runs of
// its lane. A work-item holds ROWS rows of VECTOR columns, which it reads once and writes only where the step keeps a
// state. A chunk ends there.
//
// Within a chunk the state S stays as it was, and the state after token t is D(t) S + sum over s <= t of k_s u_s' D(s,
// t), where D is a product of decays. So all of a chunk's S'k and S'q, and the products of its keys and queries with
// its keys, are computed at once. One work-item for each vector of columns then finds the updates u in order, from
// those numbers alone, and S takes them in at the end. Keys and queries stay as they were given; their lengths go into
// u and y.
//
// A work-group with all of a head's columns also applies the norm. Constants: those of delta_rule.h, CHUNK, COLUMNS,
// VECTOR, and ROWS, a multiple of 4.
#include "delta_rule.h"
#include "vector.h"

#define ACROSS (COLUMNS / VECTOR)
#define SLICES (GROUP_SIZE / ACROSS)
#define QUADS (SLICES * ROWS / 4)
#define NORMALISES (COLUMNS == VALUE_DIM)
#define SHARED_OUT(i, count) for (int i = get_local_id(0); i < (count); i += GROUP_SIZE)
#if GROUP_SIZE > 1
#define UNROLL_ROWS UNROLL
#else
#define UNROLL_ROWS
#endif

// Four elements of a key or a query from `first` on, with zeros beyond its end.
INLINE float4 quad_of(global const float* vector, int first) {
  if (first + 4 <= KEY_DIM) return vload4(0, vector + first);
  return (float4)(first < KEY_DIM ? vector[first] : 0.0f, first + 1 < KEY_DIM ? vector[first + 1] : 0.0f,
                  first + 2 < KEY_DIM ? vector[first + 2] : 0.0f, 0.0f);
}

KERNEL delta_rule_chunked(DELTA_RULE_ARGUMENTS) {
  // The keys and then the queries, with a spare quad that puts neighbouring ones in different banks.
  local float4 vectors[2 * CHUNK][QUADS + 1];
  // Each of them times each key, and last times itself.
  local float dots[2 * CHUNK][CHUNK + 1];
  // S' times each of them, by slice of rows.
  local floatv recalled[2 * CHUNK][SLICES][ACROSS];
  // First v, and then u.
  local floatv values[CHUNK][ACROSS];
  local float decay[CHUNK], strength[CHUNK];
#if NORMALISES
  local floatv gates[CHUNK][ACROSS], results[CHUNK][ACROSS];
  local float squares[CHUNK][ACROSS];
#endif

  const int head = get_group_id(0) / (VALUE_DIM / COLUMNS);
  const int first_column = get_group_id(0) % (VALUE_DIM / COLUMNS) * COLUMNS;
  const int across = get_local_id(0) % ACROSS, slice = get_local_id(0) / ACROSS;
  const int corner = slice * ROWS * VALUE_DIM + first_column + across * VECTOR;
#if SLICES * ROWS == KEY_DIM
#define HAS_ROW(i) true
#else
#define HAS_ROW(i) (slice * ROWS + (i) < KEY_DIM)
#endif

  floatv state[ROWS];
  const int end = end_of_runs(step, kinds);
  // One loop takes the chunks of all its runs, since PoCL miscompiles barriers in nested ones.
  for (int index = first_run(step, kinds) + get_group_id(1), done = 0; index < end;) {
    const Run run = run_at(step, index);
    if (done == 0) {
      UNROLL_ROWS
      for (int i = 0; i < ROWS; ++i)
        state[i] =
            HAS_ROW(i) && run.from != NO_SLOT ? LOAD_VECTOR(f32, STATE_IN(run.from) + corner + i * VALUE_DIM) : 0.0f;
    }
    int count = min(run.rows - done, CHUNK), to = NO_SLOT;
    UNROLL
    for (int t = CHUNK - 1; t >= 0; --t) {
      const int slot = step_row(step, row_of(run, done + t)).to;
      if (slot != NO_SLOT && done + t < run.rows) count = t + 1, to = slot;
    }

    // The tokens beyond the chunk's end change nothing.
    SHARED_OUT(i, 2 * CHUNK * QUADS) {
      const int t = i / QUADS % CHUNK, row = row_of(run, done + t);
      const float4 quad = quad_of(i < CHUNK * QUADS ? HEAD_OF(k, row) : HEAD_OF(q, row), i % QUADS * 4);
      vectors[i / QUADS][i % QUADS] = t < count ? quad : (float4)0.0f;
    }
    SHARED_OUT(i, CHUNK * ACROSS) {
      const int t = i / ACROSS, row = row_of(run, done + t), column = first_column + i % ACROSS * VECTOR;
      const floatv value = vector_load(HEAD_OF(v, row) + column);
      values[t][i % ACROSS] = t < count ? value : (floatv)0.0f;
#if NORMALISES
      gates[t][i % ACROSS] = vector_load(HEAD_OF(z, row) + column);
#endif
    }
    SHARED_OUT(t, CHUNK) {
      const int row = row_of(run, done + t);
      const float own_decay = DECAY_OF(row), own_strength = STRENGTH_OF(row);
      decay[t] = t < count ? own_decay : 1.0f;
      strength[t] = t < count ? own_strength : 0.0f;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    SHARED_OUT(i, 2 * CHUNK * (CHUNK + 1)) {
      const int one = i / (CHUNK + 1), place = i % (CHUNK + 1), other = place == CHUNK ? one : place;
      float4 sum = 0.0f;
      for (int j = 0; j < QUADS; ++j) sum += vectors[one][j] * vectors[other][j];
      dots[one][place] = (sum.x + sum.y) + (sum.z + sum.w);
    }
    floatv sums[2 * CHUNK];
    UNROLL
    for (int t = 0; t < 2 * CHUNK; ++t) sums[t] = 0.0f;
    UNROLL_ROWS
    for (int i = 0; i < ROWS; i += 4) {
      UNROLL
      for (int t = 0; t < 2 * CHUNK; ++t) {
        const float4 quad = vectors[t][(slice * ROWS + i) / 4];
        sums[t] = sums[t] + state[i] * quad.x + state[i + 1] * quad.y + state[i + 2] * quad.z + state[i + 3] * quad.w;
      }
    }
    UNROLL
    for (int t = 0; t < 2 * CHUNK; ++t) recalled[t][slice][across] = sums[t];
    barrier(CLK_LOCAL_MEM_FENCE);

#if SLICES > 1
    SHARED_OUT(i, 2 * CHUNK * ACROSS) {
      floatv sum = 0.0f;
      UNROLL
      for (int j = 0; j < SLICES; ++j) sum += recalled[i / ACROSS][j][i % ACROSS];
      recalled[i / ACROSS][0][i % ACROSS] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#endif

    if (slice == 0) {
      floatv updates[CHUNK];
      float kept = 1.0f;
      UNROLL
      for (int t = 0; t < CHUNK; ++t) {
        kept *= decay[t];
        floatv of_key = kept * recalled[t][0][across], result = kept * recalled[CHUNK + t][0][across];
        UNROLL
        for (int s = 0; s < t; ++s) {
          updates[s] *= decay[t];
          of_key += dots[t][s] * updates[s];
          result += dots[CHUNK + t][s] * updates[s];
        }
        const float unit = t < count ? inverse_length(dots[t][CHUNK]) : 0.0f;
        updates[t] = unit * strength[t] * (values[t][across] - unit * of_key);
        result = (result + dots[CHUNK + t][t] * updates[t]) * (inverse_length(dots[CHUNK + t][CHUNK]) * QUERY_SCALE);
#if NORMALISES
        results[t][across] = result;
        squares[t][across] = vector_sum(result * result);
#else
        if (t < count) STORE_VECTOR(f32, OUTPUT_OF(row_of(run, done + t)) + first_column + across * VECTOR, result);
#endif
      }
      UNROLL
      for (int t = 0; t < CHUNK; ++t) values[t][across] = updates[t];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    float kept = 1.0f;
    UNROLL
    for (int t = 0; t < CHUNK; ++t) kept *= decay[t], sums[t] = values[t][across];
    UNROLL_ROWS
    for (int i = 0; i < ROWS; i += 4) {
      UNROLL
      for (int j = 0; j < 4; ++j) state[i + j] *= kept;
      UNROLL
      for (int t = 0; t < CHUNK; ++t) {
        const float4 quad = vectors[t][(slice * ROWS + i) / 4];
        state[i] += quad.x * sums[t], state[i + 1] += quad.y * sums[t];
        state[i + 2] += quad.z * sums[t], state[i + 3] += quad.w * sums[t];
      }
    }
    if (to != NO_SLOT) {
      UNROLL_ROWS
      for (int i = 0; i < ROWS; ++i) {
        if (HAS_ROW(i)) STORE_VECTOR(f32, STATE_IN(to) + corner + i * VALUE_DIM, state[i]);
      }
    }
#if NORMALISES
    SHARED_OUT(i, count * ACROSS) {
      const int t = i / ACROSS, own = i % ACROSS;
      float total = 0.0f;
      for (int j = 0; j < ACROSS; ++j) total += squares[t][j];
      const floatv normalised = results[t][own] * norm_factor(total) * LOAD_VECTOR(f32, gamma + own * VECTOR);
      STORE_VECTOR(f32, OUTPUT_OF(row_of(run, done + t)) + own * VECTOR, GATED(normalised, gates[t][own]));
    }
#endif
    barrier(CLK_LOCAL_MEM_FENCE);

    done += count;
    if (done == run.rows) index += get_num_groups(1), done = 0;
  }
}
