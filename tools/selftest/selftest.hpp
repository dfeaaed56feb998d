#pragma once

#include "tools/bench/benchmarks.hpp"

namespace nibble::bench {

struct SelftestSettings {
  /// Only the kernels whose name contains one of these; all if there are none.
  std::vector<std::string> filters;
  /// Nothing new starts in the last tenth of it. If a driver hangs beyond it, the report is printed and the process
  /// ends.
  double seconds = 290;
};

/// `nibble selftest`: checks every kernel that the device accepts against a host reference, times the main ones, and
/// prints a report. Returns whether all checks ran and passed.
bool selftest(const Settings& settings, const SelftestSettings& selftest, const std::string& version);

}  // namespace nibble::bench
