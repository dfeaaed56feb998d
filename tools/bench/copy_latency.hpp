#pragma once

#include "graph/ocl/stream.hpp"
#include "tools/bench/report.hpp"

namespace nibble::bench {

/// The latency of small copies in each direction, with pageable and pinned host memory and by each policy, alone and
/// beside a 200 MB transfer.
Report copy_latencies(const ocl::Runtime& runtime);

}  // namespace nibble::bench
