#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "nibble/data_type.hpp"

namespace nibble {

enum class Precision : std::uint8_t {
  automatic,  ///< Matrix operands and the KV cache may be 16-bit, scaled so that they cannot overflow.
  f32,        ///< Nothing is narrowed.
};

/// How copies of up to `Options::small_copy_limit` bytes reach the device and come back.
enum class SmallCopies : std::uint8_t {
  automatic,  ///< By kernel while a large transfer holds the copy engine, otherwise as ordinary copies.
  always,
  never,
};

enum class BufferReuse : std::uint8_t {
  on,
  off,
  poison,  ///< Fills each freed buffer with NaN, which exposes a kernel that reads what it should not.
};

/// Reports that `done` of `total` steps of a stage are complete. Calls never overlap, but may come from any thread.
using Progress = std::function<void(std::string_view stage, std::size_t done, std::size_t total)>;

/// How a model is compiled. A field left empty takes its value from the NIBBLE_* variable of the same name.
struct Options {
  std::optional<Precision> precision;
  std::optional<bool> fusion;
  /// Records each kernel's device time, which slows launches down.
  bool profiling = false;

  std::optional<SmallCopies> small_copies;
  /// In bytes. Default: 256 KiB.
  std::optional<std::size_t> small_copy_limit;
  std::optional<BufferReuse> buffer_reuse;

  /// Holds built kernels and tuning results. Default: $XDG_CACHE_HOME/nibble or ~/.cache/nibble. "none" turns it off.
  std::filesystem::path cache_dir;

  /// Entries are KERNEL or NODE=KERNEL. The kernel "reference" stands for each primitive's reference kernel.
  std::vector<std::string> force_kernel;
  std::string force_layout;

  /// A JSON object whose keys replace the device's probed capabilities, such as {"max_group_size": 64}.
  std::string device_caps;

  /// A JSON file that gets every inference's kernel choices.
  std::filesystem::path dump_selection;
  /// A folder that gets the graph after each pass, each kernel's source and build log, and `dump_tensors`.
  std::filesystem::path dump_dir;
  /// Nodes whose name contains one of these have their outputs saved as .npy.
  std::vector<std::string> dump_tensors;

  Progress progress;

  /// The most tokens that the KV cache holds for all of the model's requests together, rounded up to pages of 32.
  /// Default: what the device can spare.
  std::optional<std::int64_t> kv_cache_tokens;
  /// f32, f16, or u8 for half of f16's size. Default: f16, or f32 with Precision::f32.
  std::optional<DataType> kv_cache_type;
};

}  // namespace nibble
