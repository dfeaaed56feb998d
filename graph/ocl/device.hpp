#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kernel_selector/device_caps.hpp"

namespace nibble::ocl {

/// Device memory. Copies share it, and it is freed with the last, once queued commands are done with it.
struct Buffer {
  struct Handle;
  std::shared_ptr<Handle> handle;

  explicit operator bool() const { return handle != nullptr; }
  std::size_t size() const;
  /// Never the same for two allocations; 0 for an empty Buffer.
  std::uint64_t id() const;
};

/// One OpenCL device with its context and built programs. Devices last as long as the process.
class Device {
 public:
  struct Handle;

  /// GPUs, the best first, then CPUs.
  static const std::vector<Device*>& all();

  /// Takes GPU, CPU, GPU.1, ...; "" or AUTO is the first of all. Fails with what there is, or what to install.
  static Device& find(std::string_view id);

  const std::string& id() const { return id_; }
  /// Known without opening the device, which takes some of its memory.
  const std::string& name() const { return caps_.name; }
  /// The first call creates the context and probes the device.
  const selector::DeviceCaps& caps();
  Handle& handle();
  /// Lets oneDNN attach itself, the first time, and notes in `caps` whether it has.
  void offer_to_library(bool (*open)(Handle& device, bool gpu));

  std::int64_t live_bytes() const;
  std::int64_t peak_bytes() const;
  void reset_peak_bytes();
  /// How many programs were built or loaded from disk.
  std::int64_t programs_built() const;

 private:
  Device(Handle* handle, selector::DeviceCaps caps) : handle_(handle), caps_(std::move(caps)) {}
  static std::vector<Device*> discover();

  Handle* handle_;
  selector::DeviceCaps caps_;
  std::string id_;
};

/// Tells a user without an OpenCL device what to install.
extern const std::string_view no_device_advice;

}  // namespace nibble::ocl
