#pragma once

#include <optional>
#include <string>

namespace nibble::ocl {

/// NVIDIA's OpenCL compiles for sm_90, which lacks `wgmma`, but a program's binary is PTX text that it will load again.
/// This changes such a binary's target to sm_90a, and turns each comment that starts with `//sm_90a ` into the
/// instruction that follows the mark. Nothing if the binary is not PTX for sm_90.
///
/// NVIDIA does not document that this works, so `DeviceCaps::wgmma` holds only where a probe has run.
std::optional<std::string> retarget_to_sm_90a(std::string binary);

}  // namespace nibble::ocl
