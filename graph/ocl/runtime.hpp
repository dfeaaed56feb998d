#pragma once

#include <filesystem>
#include <span>

#include "graph/ocl/disk_cache.hpp"
#include "graph/ocl/queue.hpp"
#include "kernel_selector/plan.hpp"
#include "nibble/error.hpp"
#include "nibble/options.hpp"

namespace nibble::ocl {

enum class Placement : std::uint8_t {
  device,
  /// Host memory that the copy engine reads at full speed. Kernels must not use it.
  pinned,
  /// Host memory that kernels can read and write while it is not mapped. Needs `host_visible_memory`.
  host_visible,
};

/// The device's compiler refused a kernel, or built one that cannot run as it was planned.
class BuildError : public Error {
 public:
  using Error::Error;
};

/// A device as one set of options sees it: its capabilities after overrides, its memory limits, its kernel cache.
/// All of it may be used from several threads.
class Runtime {
 public:
  /// `options` must have their defaults filled in.
  Runtime(Device& device, Options options);

  Device& device() const { return *device_; }
  const selector::DeviceCaps& caps() const { return caps_; }
  const Options& options() const { return options_; }

  /// Throws OutOfMemory with the sizes.
  Buffer allocate(std::size_t bytes, Placement placement = Placement::device) const;
  /// Replaces a buffer that is empty or too small. Its contents are then lost.
  void reserve(Buffer& buffer, std::size_t bytes) const {
    if (buffer && buffer.size() >= bytes) return;
    buffer = {};
    buffer = allocate(bytes);
  }

  /// From memory, from the disk cache or from source. A failed build throws a BuildError with its log.
  Program program(const selector::Launch& launch) const;

  /// Builds the programs of their launches that are missing, in parallel. `program` reports those that failed.
  void build(std::span<const selector::Plan* const> plans) const;

 private:
  Program load_or_build(const selector::Launch& launch) const;

  Device* device_;
  Options options_;
  selector::DeviceCaps caps_;
  DiskCache disk_;
};

/// One for each device of a model.
using Runtimes = std::vector<std::shared_ptr<const Runtime>>;

/// The text that the compiler gets for a launch.
std::string full_source(const selector::Launch& launch);

}  // namespace nibble::ocl
