#pragma once

#include <map>
#include <optional>
#include <vector>

#include "kernel_selector/attention/kv_format.hpp"
#include "nibble/shape.hpp"

namespace nibble::graph {

/// Which of a model's variables are KV caches in pages or recurrent states in slots, and what else a step needs to know
/// of the model.
struct KvLayout {
  struct Cache {
    selector::KvFormat format;
    std::size_t group;
    std::size_t part = 0;
    /// Set for a recurrent state: its sizes behind the batch.
    std::optional<Shape> state = {};
  };

  /// By variable.
  std::map<std::size_t, Cache> caches;
  /// Caches with the same sliding window make a page group: they share page numbers, so one table serves them all. This
  /// is each group's window, or 0 for none.
  std::vector<std::int64_t> windows;
  /// The recurrent states make one more group, whose pages are the slots.
  std::size_t state_group() const { return windows.size(); }
  /// Of one slot; 0 without such states.
  std::int64_t state_bytes() const {
    std::int64_t bytes = 0;
    for (const auto& [variable, cache] : caches) bytes += cache.state ? cache.format.page_bytes() : 0;
    return bytes;
  }
  /// Some kernel reads the Step's runs.
  bool needs_runs = false;

  /// The model's inputs that reorder the sequences, and that mark keys as padding.
  std::optional<std::size_t> beams_input, padding_input;
  /// A preset input: selector::Attention's `decoding`, `prompts` and `looks_ahead`.
  std::size_t sizes_input = 0;
  /// Some shape depends on how long the context is.
  bool length_matters = false;
};

}  // namespace nibble::graph
