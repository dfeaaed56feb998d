#include "src/llm/step_layout.hpp"

#include "base/arithmetic.hpp"

namespace nibble::llm {
namespace {

constexpr std::int64_t few_prompts = 8;

void add_rows(StepLayout& layout, const Batch::Entry& entry, std::int64_t past, std::int64_t count) {
  const Sequence& sequence = *entry.sequence;
  if (!sequence.options.embeddings.empty())
    layout.given.push_back({sequence.options.embeddings, std::ssize(layout.rows) / 2, past, count});
  for (std::int64_t position = past; position < past + count; ++position) {
    const auto place = static_cast<std::size_t>(position);
    const Token token = place < sequence.tokens.size() ? sequence.tokens[place]
                        : entry.draft.empty()          ? ~sequence.drawn_slot
                                                       : entry.draft[place - sequence.tokens.size()];
    layout.rows.push_back(static_cast<std::int32_t>(token));
    layout.rows.push_back(static_cast<std::int32_t>(position));
  }
}

graph::Step::Sequence part_of(const Batch::Entry& entry, std::int64_t first_row, std::int64_t rows, std::int64_t past) {
  return {first_row, rows, past, entry.sequence->table->pages(), &entry.sequence->table->states};
}

/// To attention, rows that look ahead are a sequence of their own.
void add_chunk(StepLayout& layout, const Batch::Entry& entry, std::int64_t count) {
  const std::int64_t end = entry.past + count;
  std::int64_t done = entry.past;
  const auto add_up_to = [&](std::int64_t position, LookAhead look_ahead) {
    if (position <= done) return;
    layout.step.sequences.push_back(
        part_of(entry, std::ssize(layout.rows) / 2 + done - entry.past, position - done, done));
    layout.step.sequences.back().look_ahead = look_ahead;
    done = position;
  };
  for (const PromptEmbeddings& given : entry.sequence->options.embeddings) {
    if (given.look_ahead == LookAhead::never || given.start >= end) continue;
    add_up_to(given.start, LookAhead::never);
    add_up_to(end_of(given), given.look_ahead);
  }
  add_up_to(end, LookAhead::never);
  add_rows(layout, entry, entry.past, count);
}

}  // namespace

std::int64_t row_bucket(std::int64_t rows, bool gpu) {
  if (rows <= 8) return rows == 0 ? 0 : power_of_two_above(rows);
  return round_up(rows, gpu ? std::clamp<std::int64_t>(power_of_two_below(rows - 1) / 2, 8, 64) : 8);
}

StepLayout lay_out_shared(const Batch& batch, bool gpu) {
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
    if (entry.scored_rows > 0) layout.first_scores.push_back(next_row() + entry.first_scored - entry.past);
    add_chunk(layout, entry, entry.rows - (entry.draws ? 1 : 0));
  }
  layout.sizes.looks_ahead = layout.step.looks_ahead();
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
    *slot++ = part_of(entry, next_row(), 1, last);
    add_rows(layout, entry, last, 1);
  }
  return layout;
}

StepLayout lay_out_drafted(const Batch& batch, bool gpu) {
  // Places for all of them to decode, so that recordings do not depend on which ones have drafts.
  const std::int64_t decoding = batch.entries.size() == 1 ? 0 : row_bucket(std::ssize(batch.entries), gpu);
  StepLayout layout{{}, {}, {}, 0};
  std::vector<graph::Step::Sequence>& sequences = layout.step.sequences;
  sequences.resize(static_cast<std::size_t>(decoding));
  std::size_t slot = 0;
  for (const Batch::Entry& entry : batch.entries) {
    (entry.draft.empty() ? sequences[slot++] : sequences.emplace_back()) =
        part_of(entry, std::ssize(layout.rows) / 2, entry.rows, entry.past);
    add_rows(layout, entry, entry.past, entry.rows);
  }
  const std::int64_t used = std::ssize(layout.rows) / 2;
  const std::int64_t rows = row_bucket(used, gpu);
  if (rows > used) sequences.push_back({used, rows - used});
  layout.rows.resize(static_cast<std::size_t>(2 * rows));
  layout.sizes = {rows, 0, 0, decoding, decoding < few_prompts ? few_prompts : rows, batch.text_length};
  return layout;
}

StepLayout lay_out_alone(const Batch& batch) {
  const Batch::Entry& entry = batch.entries.at(0);
  const std::int64_t last = entry.rows - entry.draw_count();
  const std::int64_t first_logits = entry.scored_rows > 0 ? entry.first_scored - entry.past : last;
  StepLayout layout{{{part_of(entry, 0, entry.rows, entry.past)}},
                    {entry.rows, entry.past, first_logits, 0, 0, batch.text_length},
                    {},
                    last - first_logits,
                    {0}};
  add_rows(layout, entry, entry.past, entry.rows);
  return layout;
}

}  // namespace nibble::llm
