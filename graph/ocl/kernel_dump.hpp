#pragma once

#include <filesystem>
#include <optional>

#include "kernel_selector/plan.hpp"

/// The folder `kernels/` of --dump-dir. It has NAME.cl, NAME.options and, once that was built, NAME.log.
namespace nibble::ocl {

/// NAME: the kernel function, and a digest of its constants and options.
std::string dump_name(const selector::Launch& launch);

/// Writes the source, which opens with the nodes that this and earlier calls have named as its users.
void dump_kernel(const std::filesystem::path& folder, const selector::Launch& launch,
                 const std::optional<std::string>& log, const std::vector<std::string>& users = {});

}  // namespace nibble::ocl
