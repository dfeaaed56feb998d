#include "graph/kv/step.hpp"

#include <algorithm>
#include <array>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "kernel_selector/attention/kv_format.hpp"

namespace nibble::graph {
namespace {

constexpr std::int64_t record_words = 4;

struct Run {
  std::int64_t first_row, last_row, rows, past;
  const States* states;

  Page slot_after(std::int64_t count) const {
    if (states == nullptr) return no_page;
    const auto found = states->find(past + count);
    return found != states->end() ? *found->second : no_page;
  }
};

/// Those of one row first.
std::vector<Run> runs_of(std::span<const Step::Sequence> sequences) {
  std::vector<Run> runs;
  std::map<const States*, std::size_t> places;
  // From the back, since a run's last row is listed before its others.
  std::for_each(sequences.rbegin(), sequences.rend(), [&](const Step::Sequence& part) {
    if (part.rows == 0) return;
    const auto [place, is_new] = places.emplace(part.states, runs.size());
    if (is_new || part.states == nullptr)
      return runs.push_back({part.first_row, part.first_row + part.rows - 1, part.rows, part.past, part.states});
    runs[place->second].last_row = part.first_row;
    ++runs[place->second].rows;
  });
  std::ranges::stable_partition(runs, [](const Run& run) { return run.rows == 1; });
  return runs;
}

/// A record for each run, and then one for each row.
void append_runs(std::vector<std::int32_t>& words, const std::vector<Run>& runs, std::int64_t rows) {
  const std::int64_t start = round_up(std::ssize(words), record_words);
  words.resize(static_cast<std::size_t>(start + record_words * (std::ssize(runs) + rows)));
  const auto write = [&](std::int64_t at, const std::array<std::int64_t, record_words>& record) {
    std::ranges::copy(record, words.begin() + at);
  };
  write(0, {words[0], start, std::ranges::count(runs, 1, &Run::rows), std::ssize(runs)});
  for (std::int64_t i = 0; const Run& run : runs) {
    write(start + record_words * i, {run.first_row, run.last_row, run.rows, run.slot_after(0)});
    for (std::int64_t number = 0; number < run.rows; ++number) {
      const std::int64_t row = number + 1 < run.rows ? run.first_row + number : run.last_row;
      write(start + record_words * (std::ssize(runs) + row),
            {i, number, run.past + number, run.slot_after(number + 1)});
    }
    ++i;
  }
}

}  // namespace

bool Step::looks_ahead() const {
  return std::ranges::any_of(sequences, [](const Sequence& one) { return one.look_ahead != LookAhead::never; });
}

std::vector<std::int32_t> Step::to_words(bool with_runs) const {
  constexpr std::size_t header_words = 8;
  constexpr std::size_t sequence_words = 8;
  std::vector<std::int32_t> words(header_words + sequence_words * sequences.size());
  words[0] = static_cast<std::int32_t>(sequences.size());
  std::int64_t rows_before = 0;
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    const Sequence& sequence = sequences[i];
    const std::int64_t keys = sequence.tables.empty() ? 0 : sequence.past + sequence.rows;
    if (keys > 1 << 30) fail("a context of {} tokens is beyond the limit of 2^30", keys);
    const std::int64_t tables_at = std::ssize(words);
    const std::int64_t table_size = ceil_div(keys, selector::page_tokens);
    for (const std::vector<Page>& table : sequence.tables)
      words.insert(words.end(), table.begin(), table.begin() + table_size);
    const std::int64_t padding_at = sequence.padding.empty() ? 0 : std::ssize(words);
    words.insert(words.end(), sequence.padding.begin(), sequence.padding.end());
    const std::array<std::int64_t, sequence_words> fields{
        sequence.first_row, sequence.rows, rows_before, sequence.past, keys, tables_at, table_size, padding_at};
    std::ranges::copy(fields, words.data() + header_words + sequence_words * i);
    rows_before += sequence.rows;
  }
  if (looks_ahead()) {
    words[4] = static_cast<std::int32_t>(words.size());
    for (const Sequence& sequence : sequences) words.push_back(static_cast<std::int32_t>(sequence.look_ahead));
  }
  if (with_runs) append_runs(words, runs_of(sequences), rows_before);
  return words;
}

}  // namespace nibble::graph
