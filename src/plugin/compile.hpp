#pragma once

#include "graph/graph.hpp"
#include "nibble/compiled_model.hpp"

namespace nibble {

/// Core::compile_model, for a device that may keep only a share of each layer. See graph::Target.
CompiledModel compile(const std::filesystem::path& model, const std::string& device, const Options& options,
                      const std::function<void(graph::Graph&)>& keep_share);

}  // namespace nibble
