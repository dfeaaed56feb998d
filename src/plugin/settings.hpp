#pragma once

#include "graph/ocl/runtime.hpp"
#include "nibble/options.hpp"

namespace nibble {

/// Fills what is empty from the NIBBLE_* variables, then from the defaults. No cache is an empty `cache_dir`
/// afterwards.
Options complete(Options options);

Precision parse_precision(std::string_view text);
SmallCopies parse_small_copies(std::string_view text);
/// None for "auto".
std::optional<DataType> parse_kv_cache_type(std::string_view text);

/// An empty name means $NIBBLE_DEVICE.
std::string device_or_default(const std::string& name);
/// The same, and else the best.
ocl::Device& find_device(const std::string& name);

std::shared_ptr<const ocl::Runtime> open_runtime(const std::string& device, const Options& options);

}  // namespace nibble
