// Readies the exchange for decoder_persistent_mma: the roll is empty, x stands as the output of a layer before the
// first, and every other word has that layer's tag too. Constants: WORDS, X_AT, HIDDEN.
#include "exchange.h"

KERNEL decoder_begin(global const float* x, global uint* exchange) {
  const int i = get_global_id(0);
  if (i < WORDS) exchange[i] = i < X_AT ? 0 : tagged(i < X_AT + HIDDEN ? x[i - X_AT] : 0.0f, 1);
}
