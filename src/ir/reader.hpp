#pragma once

#include <filesystem>

#include "graph/graph.hpp"

namespace nibble::ir {

/// Reads an .xml file and maps the .bin beside it, or those of openvino_model in a folder. Of a multimodal export's
/// folder it reads the language model, with `join_parts`.
graph::Graph read_model(const std::filesystem::path& path);

/// The same from memory. `weights` is the .bin as u8; if it is empty, `missing_weights` says why.
graph::Graph parse_model(std::string_view xml, const Tensor& weights, const std::string& weights_name,
                         const std::string& missing_weights = {});

}  // namespace nibble::ir
