// Which input, matrix and output a row of a fully connected kernel stands for. The macros use fc.h's arguments.
//
//   INPUT_ROW(row)         Its input. Rows past the end have one too, so loads need no guard.
//   EXPERT_OF(row)         The number of its matrix, and of its bias.
//   FIRST_WEIGHT_ROW(row)  Where that matrix starts among the rows of W.
//   HAS_OUTPUT(row)        Whether it is stored, which is then in OUTPUT_ROW(row).
//   IS_IDLE(row)           True only if a work-group whose rows start here has nothing to store.
//
// With EXPERTS, W is that many matrices of EXPERT_STRIDE rows each. With ROUTED, output row r multiplies input row
// r / ROUTED by matrix experts[r]; without it, the rows are shared out in order. A work-group then takes one row.
//
// But with SORTED_TILE_ROWS, `experts` is the table of sorted_rows.h and a kernel's rows are its slots, so that a
// work-group can take many rows of one tile. Each place along the grid's third axis starts one tile later.
#pragma once
#include "common.h"

#ifdef SORTED_TILE_ROWS

#include "sorted_rows.h"

#define SORTED ((global const SortedRows*)experts)
#define SLOT(row) ((uint)get_group_id(2) * SORTED_TILE_ROWS + min((int)(row), rows - 1))
#define OUTPUT_ROW(row) ROW_IN_SLOT(SORTED, SLOT(row))
#define INPUT_ROW(row) (x + (size_t)input_row_of(OUTPUT_ROW(row)) * K)
#define EXPERT_OF(row) (TILE_OF_SLOT(SORTED, SLOT(row))->expert)
#define IS_IDLE(row) (OUTPUT_ROW(row) == NO_ROW)

#else

#define OUTPUT_ROW(row) (row)
#define IS_IDLE(row) false

#ifdef ROUTED
#define INPUT_ROW(row) (x + (size_t)((row) / ROUTED) * K)
#define EXPERT_OF(row) clamp(experts[row], 0, EXPERTS - 1)
#else
#define INPUT_ROW(row) (x + (size_t)min((int)(row), rows - 1) * K)
#ifdef EXPERTS
#define EXPERT_OF(row) ((row) / (rows / EXPERTS))
#else
#define EXPERT_OF(row) 0
#define EXPERT_STRIDE 0
#endif
#endif

#endif

#define FIRST_WEIGHT_ROW(row) ((size_t)EXPERT_OF(row) * EXPERT_STRIDE)
#define HAS_OUTPUT(row) ((row) < rows && !IS_IDLE(row))
