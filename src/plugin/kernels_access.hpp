#pragma once

#include "graph/ocl/stream.hpp"
#include "nibble/kernels.hpp"

/// For other public calls that work in the queue of a Kernels.
namespace nibble {

ocl::Stream& stream_of(const Kernels& kernels);
/// It fails unless the tensor is dense, and on that device.
const ocl::Buffer& buffer_of(const Kernels& kernels, const DeviceTensor& tensor);

}  // namespace nibble
