// The reference attention kernel. A work-item takes one row and passes over its keys once, with a running softmax.
// Constants: those of attention.h; the tier is the portable one.
#include "attention.h"

KERNEL attention_ref(ATTENTION_ARGUMENTS) {
  const Head h = THIS_HEAD;
  const int row = get_global_id(0);
  if (row >= geometry.queries * GROUP) return;
  float query[LANE_ELEMENTS], sums[VALUE_DIM] = {0.0f}, top = -INFINITY, total = 0.0f;
  load_query(&h, row, query);

  for (int key = first_key(&h, row); key < end_key(&h, row); ++key) {
    float product = 0.0f;
    for (int d = 0; d < HEAD_DIM; ++d) product += query[d] * LOAD(KV_TYPE, h.k, (size_t)key * HEAD_DIM + d);
    const float score = masked(&h, row, key, product * geometry.scale * key_scale(&h, key));
    if (score == -INFINITY || is_padding(&h, key)) continue;
    const float new_top = fmax(top, score), fade = weight_of(top, new_top), weight = weight_of(score, new_top);
    for (int d = 0; d < VALUE_DIM; ++d) {
      sums[d] = sums[d] * fade + weight * value_scale(&h, key) * LOAD(KV_TYPE, h.v, (size_t)key * VALUE_DIM + d);
    }
    total = total * fade + weight, top = new_top;
  }
  for (int d = 0; d < VALUE_DIM; ++d) output_of(&h, row)[d] = total == 0.0f ? 0.0f : sums[d] / total;
}
