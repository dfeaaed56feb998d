#pragma once

#include "src/llm/model_feed.hpp"
#include "src/llm/sequence.hpp"

namespace nibble::llm {

/// A batch as rows of the model's tensors.
struct StepLayout {
  graph::Step step;
  ModelFeed::Sizes sizes;
  /// A token and a position for each row, as selector::StepInputs takes them.
  std::vector<std::int32_t> rows;
  /// The row of the logits for the first draw; the others' follow.
  std::int64_t first_draw;
  /// For each entry that scores its prompt, the row of the logits for the first position that it scores.
  std::vector<std::int64_t> first_scores = {};
  std::vector<GivenSpan> given = {};
};

/// Rounds a number of rows up to one of few, so that recordings come back. On a CPU each further row costs its share of
/// the time, and a new recording little beside a step.
std::int64_t row_bucket(std::int64_t rows, bool gpu);

/// For a model whose sequences share steps: the chunks of prompts, then rows that fill up the bucket, then the last row
/// of each sequence that draws. Each of those last rows is a sequence of its own to attention, which splits its keys
/// among work-groups. They alone have logits, unless a prompt is scored: then all have, so that recordings come back.
StepLayout lay_out_shared(const Batch& batch, bool gpu);

/// For such a model's step with drafts, in which all rows draw: each sequence's rows in turn, and then rows that fill
/// up the bucket. To attention, a sequence with a draft is a prompt.
StepLayout lay_out_drafted(const Batch& batch, bool gpu);

/// For any model: the rows of the batch's one sequence, as a plain inference would get them.
StepLayout lay_out_alone(const Batch& batch);

}  // namespace nibble::llm
