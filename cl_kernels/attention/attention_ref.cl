// The reference attention kernel. A work-item takes one row and passes over its keys once, with an online softmax.
// Constants: those of attention.h; the tier is the portable one.
#include "attention.h"

KERNEL attention_ref(ATTENTION_ARGUMENTS) {
  const Head h = head_of_block(ARGUMENTS_AS_HEAD, step, get_group_id(0), GROUP_SIZE);
  const int row = h.first_row + get_local_id(0);
  if (row > last_row_of(&h)) return;
  float query[LANE_ELEMENTS], sums[VALUE_DIM] = {0.0f}, top = -INFINITY, total = 0.0f;
  load_query(&h, row, query);

  for (int key = first_key(&h, row); key < end_key(&h, row); ++key) {
    const KvRow k_row = key_row(&h, key), v_row = value_row(&h, key);
    float product = 0.0f;
    for (int d = 0; d < HEAD_DIM; ++d) product += query[d] * ROW_ELEMENT(k_row, d);
    const float score = masked(&h, row, key, product * geometry.scale * scale_of(k_row));
    if (score == -INFINITY || is_padding(&h, key)) continue;
    const float new_top = fmax(top, score), rescale = weight_of(top, new_top), weight = weight_of(score, new_top);
    for (int d = 0; d < VALUE_DIM; ++d) {
      sums[d] = sums[d] * rescale + weight * scale_of(v_row) * ROW_ELEMENT(v_row, d);
    }
    total = total * rescale + weight, top = new_top;
  }
  for (int d = 0; d < VALUE_DIM; ++d) store_element(&h, row, d, sums[d], top, total);
}
