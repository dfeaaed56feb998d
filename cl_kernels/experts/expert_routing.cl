// Chooses each token's TOP_K of EXPERTS experts, best first, and weighs them by the softmax of their scores: over all
// experts, or with RENORMALISE over the chosen ones. A work-group takes one token; an item ranks an expert by counting.
#include "subgroup.h"

KERNEL expert_routing(global const float* restrict scores, global float* restrict weights,
                      global int* restrict experts) {
  local float line[EXPERTS], chosen[TOP_K], shared[SUBGROUPS];
  const size_t token = get_group_id(0);
  const int item = get_local_id(0);
  float top = -INFINITY, total = 0.0f;
  for (int e = item; e < EXPERTS; e += GROUP_SIZE) {
    const float score = scores[token * EXPERTS + e];
    // Without a total order two experts could share a rank, and leave another unwritten.
    line[e] = isnan(score) ? INFINITY : score;
    top = fmax(top, line[e]);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  top = group_max(top, shared);

  for (int e = item; e < EXPERTS; e += GROUP_SIZE) {
    const float own = line[e], weight = exp(own - top);
    int rank = 0;
    for (int other = 0; other < EXPERTS; ++other) rank += line[other] > own || (line[other] == own && other < e);
    if (rank < TOP_K) chosen[rank] = weight, experts[token * TOP_K + rank] = e;
    if (rank < TOP_K || !RENORMALISE) total += weight;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  total = group_sum(total, shared);
  for (int rank = item; rank < TOP_K; rank += GROUP_SIZE) weights[token * TOP_K + rank] = chosen[rank] / total;
}
