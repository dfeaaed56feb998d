#include "graph/ocl/features.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace nibble::ocl {
namespace {

std::size_t least_subgroup_size(const Features& features) {
  return features.subgroup_sizes.empty() ? 0 : std::ranges::min(features.subgroup_sizes);
}

}  // namespace

bool Features::has(std::string_view extension) const {
  return fmt::format(" {} ", extensions).find(fmt::format(" {} ", extension)) != std::string::npos;
}

bool Features::offers_subgroups() const {
  return most_subgroups > 0 || has("cl_khr_subgroups") || has("cl_intel_subgroups");
}

std::string Features::atomics_language() const {
  // CL_DEVICE_ATOMIC_ORDER_ACQ_REL and CL_DEVICE_ATOMIC_SCOPE_DEVICE.
  constexpr std::uint64_t needed = 1U << 1U | 1U << 5U;
  if ((atomics & fences & needed) == needed) return "CL3.0";
  return language.starts_with("OpenCL C 2.") ? "CL2.0" : "";
}

std::int64_t Features::lane_registers() const {
  // A thread of an Intel GPU has 128 registers, each as wide as its narrowest sub-group.
  const bool roomy = has("cl_nv_device_attribute_query") || has("cl_amd_device_attribute_query") ||
                     (has("cl_intel_subgroups") && least_subgroup_size(*this) == 16);
  return roomy ? 128 : 64;
}

std::int64_t Features::xmx() const {
  const std::size_t size = least_subgroup_size(*this);
  const bool offered = has("cl_intel_subgroup_matrix_multiply_accumulate") && (size == 8 || size == 16);
  return offered ? static_cast<std::int64_t>(size) : 0;
}

}  // namespace nibble::ocl
