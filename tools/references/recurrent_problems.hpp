#pragma once

#include "kernel_selector/recurrent/recurrent.hpp"
#include "tools/references/problem.hpp"

namespace nibble::bench {

/// One sequence of a step.
struct StepRun {
  std::int64_t rows;
  /// Otherwise it starts from zeros.
  bool continues = true;
  /// After how many rows its state is kept, besides after all.
  std::vector<std::int64_t> checkpoints = {};
};

/// Both lay the step out as an engine does, with each run's last row apart and with rows that fill it up. They fill in
/// the rows and the sources. The second output is the pool of states, in which no other slot may change.
Problem short_convolution_problem(selector::ShortConvolution convolution, const std::vector<StepRun>& runs);
/// Pairs of heads share their queries and keys.
Problem delta_rule_problem(selector::DeltaRule rule, const std::vector<StepRun>& runs);
Problem token_positions_problem(const std::vector<StepRun>& runs);

}  // namespace nibble::bench
