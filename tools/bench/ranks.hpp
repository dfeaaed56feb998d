#pragma once

#include "tools/bench/benchmarks.hpp"
#include "tools/bench/report.hpp"

namespace nibble::bench {

/// The model of a command. If its experts are split, this is rank 0's side of that.
CompiledModel load_model(const Settings& settings, const std::filesystem::path& path, const Options& options);

/// A row for each rank of a split model, with its memory and its requests.
Report report_ranks(const CompiledModel& model);

/// Collective: times dispatch and combine for each count of tokens, beside the copies and MPI_Alltoallv of the bytes
/// that they move, and checks their results. Every rank gets the report.
std::string bench_dispatch(const Settings& settings, const std::vector<std::int64_t>& tokens, std::int64_t iterations);

}  // namespace nibble::bench
