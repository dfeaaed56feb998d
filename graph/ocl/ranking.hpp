#pragma once

#include <cstdint>

#include "kernel_selector/device_caps.hpp"

namespace nibble::ocl {

/// What orders the devices. All of it is known before a device is opened.
struct Standing {
  /// PCI's numbers.
  enum Vendor : std::uint16_t { amd = 0x1002, nvidia = 0x10de, intel = 0x8086 };

  selector::DeviceCaps caps;
  std::uint32_t vendor = 0;
  std::int64_t megahertz = 0;
};

/// GPUs come before CPUs, those with memory of their own first, and then those that can do more arithmetic.
bool ranks_before(const Standing& a, const Standing& b);

}  // namespace nibble::ocl
