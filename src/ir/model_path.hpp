#pragma once

#include <filesystem>

namespace nibble::ir {

/// The .xml file that `path` means: itself, or openvino_model.xml in that folder. For a model of another format it
/// fails with what that is, and with a command that makes IR.
std::filesystem::path find_xml(const std::filesystem::path& path);

}  // namespace nibble::ir
