#pragma once

#include <filesystem>
#include <functional>

#include "tools/models/architecture.hpp"

namespace nibble::models {

/// Writes it with seeded random weights, in the graph and the compression that optimum-intel exports. `approve` gets
/// the size of the weights in bytes before they are written, and may throw.
std::filesystem::path write_synthetic(const Architecture& architecture, const std::filesystem::path& folder,
                                      std::uint64_t seed = 1, const std::function<void(std::size_t)>& approve = {});

}  // namespace nibble::models
