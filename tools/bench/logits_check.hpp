#pragma once

#include <deque>

#include "tools/bench/benchmarks.hpp"
#include "tools/bench/report.hpp"

namespace nibble::bench {

/// Compares a language model's logits with those of its unfused graph in f32: after a prompt of each length and four
/// further tokens, and after a short prompt on the reference kernels.
///
/// A router picks experts by rank, so where two scores nearly tie any rounding may pick the other, and the two runs
/// would compute different functions from there on. The unfused run therefore settles near ties as the model did.
class LogitsCheck {
 public:
  /// Runs the model, which is not needed afterwards. Prompts go in `chunk` tokens at a time.
  LogitsCheck(const CompiledModel& model, std::span<const std::int64_t> contexts, std::int64_t chunk);

  /// Runs the unfused graph of the model at `path` and returns the errors, or fails if one is too large.
  Report compare(const std::filesystem::path& path, const Settings& settings) const;

 private:
  struct Run {
    std::int64_t prompt;
    std::vector<std::int64_t> tokens;
    Tensor logits = {};
    /// [tokens, k] for each router that ran, in order.
    std::deque<Tensor> experts = {};
  };

  Run record(const CompiledModel& model, std::int64_t prompt) const;
  Report compare(const Run& run, const CompiledModel& unfused, std::string_view against) const;

  std::int64_t chunk_;
  double allowed_error_;
  std::vector<Run> runs_;
  Run short_run_;
};

/// Makes `chosen` the best of one token's softmax `scores` by zeroing those that beat them, unless one does so by more
/// than 5%. Returns whether it changed any.
bool settle_near_tie(std::span<float> scores, std::span<const std::int32_t> chosen);

/// The same for a router that chooses before its softmax. The rivals get the lowest float.
bool settle_near_tie_of_logits(std::span<float> logits, std::span<const std::int32_t> chosen);

}  // namespace nibble::bench
