#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "nibble/generator.hpp"

namespace nibble::graph {

/// The number of a page in its page group.
using Page = std::int32_t;
/// In a page table, for a page that has been given up behind a sliding window.
inline constexpr Page no_page = -1;

/// A sequence's recurrent states: by a number of tokens, the slot for the state after them. A slot is a page of the
/// state group, and is free again once nothing holds it. Without an entry for 0 tokens, that state is zeros.
using States = std::map<std::int64_t, std::shared_ptr<const Page>>;

/// Tells the attention kernels which rows of an inference continue which sequence, and where its pages are. It lives
/// in a device buffer, so one recording serves all steps with as many rows. cl_kernels/attention/kv_pages.h reads it.
///
/// Recurrent layers read it as *runs*, which cl_kernels/recurrent/step_runs.h describes. A run starts from the state
/// before its first row, and fills every slot that its `states` have up to its last.
struct Step {
  struct Sequence {
    /// Its new tokens among the rows of the model's tensors, and how many tokens come before them.
    std::int64_t first_row = 0, rows = 0, past = 0;
    /// One for each page group. Without any, the rows only fill the step up, and attention gives them zeros.
    std::span<const std::vector<Page>> tables = {};
    /// Null for rows that fill the step up. A sequence of one row that has the same as one that ends before it is the
    /// last row of that one's run.
    const States* states = nullptr;
    /// Bit i % 32 of word i / 32 is set if no query sees key i. Empty without such a key.
    std::vector<std::uint32_t> padding = {};
    /// Where each of its rows sees all of them.
    LookAhead look_ahead = LookAhead::never;
  };

  /// The first selector::Attention::decoding have one row or none.
  std::vector<Sequence> sequences;

  /// As selector::Attention::looks_ahead.
  bool looks_ahead() const;
  /// What the device buffer holds.
  std::vector<std::int32_t> to_words(bool with_runs = false) const;
};

}  // namespace nibble::graph
