// The part of a step that recurrent layers read, as graph/kv/step.hpp describes it for the host. A *run* is all the
// rows of one sequence, in the order of its text. It starts from the state in one slot, and leaves states in others.
//
// A pool holds one layer's states as [slot][SLOT_FLOATS].
#pragma once
#include "common.h"

#define NO_SLOT (-1)

typedef struct {
  // All rows but the last follow each other.
  int first_row, last_row, rows;
  // NO_SLOT for a state of zeros.
  int from;
} Run;

typedef struct {
  // Its run, its number within that, and its position in the text.
  int run, number, position;
  // The slot for the state after it, or NO_SLOT.
  int to;
} StepRow;

// The runs of one row are listed first. A launch serves those, the others, or both.
#define SHORT_RUNS 1
#define LONG_RUNS 2
INLINE int first_run(global const int* step, int kinds) { return kinds & SHORT_RUNS ? 0 : step[2]; }
INLINE int end_of_runs(global const int* step, int kinds) { return kinds & LONG_RUNS ? step[3] : step[2]; }

INLINE Run run_at(global const int* step, int index) {
  const int4 words = ((global const int4*)(step + step[1]))[index];
  const Run run = {words.x, words.y, words.z, words.w};
  return run;
}

INLINE StepRow step_row(global const int* step, int row) {
  const int4 words = ((global const int4*)(step + step[1]))[step[3] + row];
  const StepRow result = {words.x, words.y, words.z, words.w};
  return result;
}

// A number beyond the run gives its last row.
INLINE int row_of(Run run, int number) { return number < run.rows - 1 ? run.first_row + number : run.last_row; }

// Where an operand's columns start in its tensor, and how many that has.
typedef struct {
  int start, width;
} Columns;

INLINE global const float* row_in(global const float* tensor, Columns columns, int row) {
  return tensor + (size_t)row * columns.width + columns.start;
}
