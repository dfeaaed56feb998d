#include "graph/kv/step.hpp"

#include <algorithm>
#include <array>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "kernel_selector/attention/kv_format.hpp"

namespace nibble::graph {

std::vector<std::int32_t> Step::to_words() const {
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
  return words;
}

}  // namespace nibble::graph
