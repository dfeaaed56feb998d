// Turns what a page of f16 or u8 holds into the f16 that tensor cores take. The row's scale is still to be applied.
#pragma once
#include "kv_pages.h"
#include "mma.h"

// A piece is eight elements of a row.
#if KV_BYTES == 2
typedef uint4 KvPiece;
INLINE uint4 piece_halves(KvPiece piece) { return piece; }
#else
typedef uint2 KvPiece;
// A code below the byte 0x64 is the f16 1024 + code, from which 1024 + KV_ZERO is then taken.
INLINE uint code_halves(uint codes, uint choice) {
  return half2_fma(permute_bytes(codes, 0x64646464, choice), 0x3c003c00, 0xe480e480);
}
INLINE uint4 piece_halves(KvPiece piece) {
  return (uint4)(code_halves(piece.x, 0x4140), code_halves(piece.x, 0x4342), code_halves(piece.y, 0x4140),
                 code_halves(piece.y, 0x4342));
}
#endif

// The online softmax gives the top score a weight of 2 to this power, so that f16 holds far smaller ones well too.
#define WEIGHT_EXPONENT 7
