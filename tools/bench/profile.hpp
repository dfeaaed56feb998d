#pragma once

#include <filesystem>
#include <functional>

#include "nibble/explanation.hpp"
#include "tools/bench/report.hpp"

namespace nibble::bench {

/// Adds two tables: each node's kernel, device time, bytes and share of the ceiling, and their sums by kernel and size.
/// The times are medians over many calls of `profile_again`, which repeats the inference.
void add_profile(Report& report, const std::function<std::vector<ProfilingInfo>()>& profile_again, double ceiling);

/// A file for chrome://tracing and Perfetto.
void write_trace(const std::filesystem::path& path, const std::vector<ProfilingInfo>& nodes);

}  // namespace nibble::bench
