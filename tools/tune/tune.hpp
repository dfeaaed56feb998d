#pragma once

#include "tools/bench/benchmarks.hpp"

namespace nibble::bench {

/// Measures the candidates for a model's products and attention, stores the winners for the selector, and returns its
/// report.
std::string tune(const Settings& settings, const std::filesystem::path& model);

}  // namespace nibble::bench
