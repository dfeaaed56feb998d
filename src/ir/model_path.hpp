#pragma once

#include <filesystem>

namespace nibble::ir {

inline constexpr std::string_view language_model_name = "openvino_language_model.xml";

/// The .xml file that `path` means: itself, or in that folder openvino_model.xml or else the language model. For a
/// model of another format it fails with what that is, and with a command that makes IR.
std::filesystem::path find_xml(const std::filesystem::path& path);

}  // namespace nibble::ir
