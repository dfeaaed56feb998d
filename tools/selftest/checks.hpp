#pragma once

#include "tools/references/problem.hpp"

namespace nibble::bench {

/// A problem for every kernel that accepts it.
struct Check {
  std::string name;
  std::function<Problem()> make;
  /// Stands in for the kernels' tolerances.
  std::optional<double> allowed_error = {};
};

/// Small problems of awkward sizes that together reach every kernel, those that models need most first.
std::vector<Check> selftest_checks(const selector::DeviceCaps& device);

/// The main kernels of a 7B language model, to be timed.
std::vector<Check> selftest_timings(const selector::DeviceCaps& device);

}  // namespace nibble::bench
