#pragma once

#include "tests/support/support.hpp"

namespace nibble::test {

/// Options under which the device has tensor cores, be they emulated; none if it cannot.
inline std::optional<Options> with_tensor_cores() {
  for (const auto& view : device_views()) {
    selector::DeviceCaps caps = view->caps();
    if (!caps.has_mma()) continue;
    caps.onednn = false;
    if (caps.ptx_emulated) caps.bulk_local_memory = 200'000;
    Options options;
    options.device_caps = to_json(caps);
    return options;
  }
  return std::nullopt;
}

inline constexpr std::string_view no_tensor_cores = "SKIPPED: the device has no tensor cores, and cannot emulate them";

}  // namespace nibble::test
