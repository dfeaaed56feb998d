#pragma once

#include "tools/bench/benchmarks.hpp"
#include "tools/bench/report.hpp"

namespace nibble::bench {

/// Times an Engine with each number of requests in `settings.concurrency`, for each context. All arrive at once, with
/// prompts that share nothing.
Report time_concurrency(const CompiledModel& model, const ModelSettings& settings);

}  // namespace nibble::bench
