#include "src/llm/step_layout.hpp"

#include "base/arithmetic.hpp"

namespace nibble::llm {
namespace {

void add_rows(StepLayout& layout, const Sequence& sequence, std::int64_t past, std::int64_t count) {
  for (std::int64_t position = past; position < past + count; ++position) {
    const bool known = position < std::ssize(sequence.tokens);
    layout.rows.push_back(known ? static_cast<std::int32_t>(sequence.tokens[static_cast<std::size_t>(position)])
                                : ~sequence.drawn_slot);
    layout.rows.push_back(static_cast<std::int32_t>(position));
  }
}

}  // namespace

std::int64_t row_bucket(std::int64_t rows, bool gpu) {
  if (rows <= 8) return rows == 0 ? 0 : power_of_two_above(rows);
  return round_up(rows, gpu ? std::clamp<std::int64_t>(power_of_two_below(rows - 1) / 2, 8, 64) : 8);
}

StepLayout lay_out_shared(const Batch& batch, bool gpu) {
  constexpr std::int64_t few_prompts = 8;
  const std::int64_t draws = std::ranges::count(batch.entries, true, &Batch::Entry::draws);
  std::int64_t used = 0;
  for (const Batch::Entry& entry : batch.entries) used += entry.rows;
  const std::int64_t rows = row_bucket(used, gpu);
  const std::int64_t decoding = row_bucket(draws, gpu);
  const bool scores = std::ranges::any_of(batch.entries, &Batch::Entry::scored_rows);
  const std::int64_t first_logits = scores ? 0 : rows - decoding;

  StepLayout layout{{}, {rows, 0, first_logits, decoding, 0, batch.text_length}, {}, rows - draws - first_logits};
  std::vector<graph::Step::Sequence>& sequences = layout.step.sequences;
  sequences.resize(static_cast<std::size_t>(decoding));
  const auto next_row = [&] { return std::ssize(layout.rows) / 2; };
  for (const Batch::Entry& entry : batch.entries) {
    const std::int64_t count = entry.rows - (entry.draws ? 1 : 0);
    if (count > 0) sequences.push_back({next_row(), count, entry.past, entry.sequence->table->pages()});
    if (entry.scored_rows > 0) layout.first_scores.push_back(next_row() + entry.first_scored - entry.past);
    add_rows(layout, *entry.sequence, entry.past, count);
  }
  auto slot = sequences.begin();
  if (used == draws) {
    for (std::int64_t row = 0; row < rows - used; ++row) *slot++ = {row, 1};
  } else {
    if (rows > used) sequences.push_back({next_row(), rows - used});
    layout.sizes.prompts = std::ssize(sequences) - decoding <= few_prompts ? few_prompts : rows;
    slot = sequences.begin();
  }
  layout.rows.resize(static_cast<std::size_t>(2 * (rows - draws)));
  for (const Batch::Entry& entry : batch.entries) {
    if (!entry.draws) continue;
    const std::int64_t last = entry.past + entry.rows - 1;
    *slot++ = {next_row(), 1, last, entry.sequence->table->pages()};
    add_rows(layout, *entry.sequence, last, 1);
  }
  return layout;
}

StepLayout lay_out_alone(const Batch& batch) {
  const Batch::Entry& entry = batch.entries.at(0);
  const std::int64_t last = entry.rows - (entry.draws ? 1 : 0);
  const std::int64_t first_logits = entry.scored_rows > 0 ? entry.first_scored - entry.past : last;
  StepLayout layout{{{{0, entry.rows, entry.past, entry.sequence->table->pages()}}},
                    {entry.rows, entry.past, first_logits, 0, 0, batch.text_length},
                    {},
                    last - first_logits,
                    {0}};
  add_rows(layout, *entry.sequence, entry.past, entry.rows);
  return layout;
}

}  // namespace nibble::llm
