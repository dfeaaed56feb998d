#pragma once

#include "graph/ocl/device.hpp"
#include "graph/ocl/features.hpp"
#include "kernel_selector/plan.hpp"

namespace cl {
class Device;
class Program;
}  // namespace cl

namespace nibble::ocl {

Features query_features(const cl::Device& device);

/// The sub-group size that the compiler chose for a kernel; 0 if the driver does not say.
std::int64_t subgroup_size_of(const Device::Handle& device, const cl::Program& program, const std::string& kernel,
                              std::int64_t group_size);

/// Runs a launch of xmx_probe.cl. Empty if the built-in agrees with its emulation, and otherwise what went wrong.
std::string xmx_fault(const Device::Handle& device, const selector::Launch& probe);

}  // namespace nibble::ocl
