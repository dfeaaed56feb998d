#pragma once

#include "kernel_selector/plan.hpp"

/// For kernels on cl_kernels/include/xmx.h.
namespace nibble::selector {

/// Empty if such kernels can run.
std::string xmx_refusal(const DeviceCaps& device);

/// The device as they see it, with the sub-group size of its matrix units.
DeviceCaps xmx_view(const DeviceCaps& device);

/// Adds that header's constants to a launch for the view. `sums` is the floats that a lane accumulates in: with more
/// than 64, a thread gets twice the registers, and half as many threads run.
void use_xmx(Launch& launch, const DeviceCaps& device, std::int64_t sums);

/// The sub-groups that a work-group can have, also with twice the registers.
std::int64_t most_xmx_subgroups(const DeviceCaps& device);

Launch xmx_probe(const DeviceCaps& device);

}  // namespace nibble::selector
