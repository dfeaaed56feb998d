// Turns a narrow tensor (narrow.h) back into f32 [rows / positions][width][positions], for a kernel that cannot read
// it. A work-item takes one element.
#include "narrow.h"

KERNEL widen_rows_mma(global const uint4* restrict narrow, global float* restrict y, long rows, long width,
                      long positions) {
  const long i = get_global_id(0), column = i / positions % width;
  if (i >= rows * width) return;
  const long piece = column / PIECE * rows + i / positions / width * positions + i % positions;
  y[i] = LOAD(f16, (global const ushort*)narrow, piece * PIECE + column % PIECE) *
         scales_after(narrow, CEIL_DIV(width, PIECE) * rows)[piece];
}
