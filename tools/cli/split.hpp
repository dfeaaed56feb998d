#pragma once

#include "tools/cli/synthetic_folder.hpp"

/// What the commands do differently under `--split experts`.
namespace nibble::cli {

/// Collective: gives the path of a synthetic model that one rank of each host has written into its `folder`. With
/// `kept_in` only rank 0 writes, so all must see that folder.
std::filesystem::path share_synthetic(std::optional<SyntheticFolder>& folder, const SyntheticSettings& synthetic,
                                      const bench::Settings& settings, const std::filesystem::path& kept_in);

/// All that a rank other than 0 does in a command.
void serve_experts(const bench::Settings& settings, const std::filesystem::path& model,
                   const SyntheticSettings& synthetic);

/// Says on stderr where each rank of a split model is, and how much of it is there.
void announce_ranks(const CompiledModel& model);

}  // namespace nibble::cli
