#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace nibble::ocl {

/// A driver's answers about what OpenCL 1.2 does not promise. A query that it does not know leaves the default.
struct Features {
  std::string extensions = {};
  /// CL_DEVICE_OPENCL_C_VERSION, such as "OpenCL C 2.0".
  std::string language = {};
  /// CL_DEVICE_MAX_NUM_SUB_GROUPS, from OpenCL 2.1 on.
  std::uint32_t most_subgroups = 0;
  /// CL_DEVICE_ATOMIC_MEMORY_CAPABILITIES and CL_DEVICE_ATOMIC_FENCE_CAPABILITIES, from OpenCL 3.0 on.
  std::uint64_t atomics = 0, fences = 0;
  /// CL_DEVICE_SUB_GROUP_SIZES_INTEL.
  std::vector<std::size_t> subgroup_sizes = {};

  bool has(std::string_view extension) const;
  /// rusticl and clvk have them without an extension, since cl_khr_subgroups also promises independent progress.
  bool offers_subgroups() const;
  /// For the fields of DeviceCaps with these names.
  std::string atomics_language() const;
  std::int64_t lane_registers() const;
  /// The sub-group size of the matrix built-in; 0 without it.
  std::int64_t xmx() const;
};

}  // namespace nibble::ocl
