// Computes an expression of up to four broadcast inputs, which are the walk's tensors. The output is dense.
//
// Constants: TYPE_0 to TYPE_3, READ_0(i) to READ_3(i), which give an input's element, OUTPUT_TYPE, and STEPS,
// statements that compute `result` from INPUT(0) to INPUT(3).
#include "functions.h"
#include "walk.h"

// Weights in a form that no product reads come here to be expanded.
#define FOUR_BIT_ELEMENT(bytes, i, values) shuffle((float16)values, (uint2)(bytes[i / 2] >> i % 2 * 4)).x
INLINE float widen_e8m0(uint code) { return code == 255 ? NAN : as_float(max(code << 23, 1u << 22)); }

KERNEL eltwise(global const STORED(TYPE_0) * restrict input_0, global const STORED(TYPE_1) * restrict input_1,
               global const STORED(TYPE_2) * restrict input_2, global const STORED(TYPE_3) * restrict input_3,
               global STORED(OUTPUT_TYPE) * restrict output, Walk walk) {
  long at[WALK_TENSORS];
  const INDEX item = get_global_id(0), runs = CEIL_DIV((INDEX)walk.size[0], RUN);
  const int run = start_run(&walk, item, at);
  const size_t first = RUN == 1 ? item : item / runs * walk.size[0] + item % runs * RUN;
  // MOVES_j is the input's innermost stride. On a CPU it is a constant, so that the loop becomes vectors.
#define INPUT(j) READ_##j((at[j] + i * MOVES_##j))
  for (int i = 0; i < run; ++i) {
    STEPS;
    STORE(OUTPUT_TYPE, output, first + i, result);
  }
}
