#pragma once

#include <functional>
#include <span>

#include "graph/ocl/runtime.hpp"

/// Carries out the work that plans hand to oneDNN: on an Intel GPU through OpenCL interop, in the request's queue; on a
/// CPU in the buffers themselves, mapped. In a build without oneDNN, absent.cpp stands in for the rest of the folder.
namespace nibble::onednn {

/// Whether oneDNN serves the device, which it then stays attached to.
bool open(ocl::Device::Handle& device, bool gpu);

/// Buffers that the calls of one queue share. They only grow.
using Workspace = std::array<ocl::Buffer, 3>;

using Buffers = std::span<const ocl::Buffer* const>;

/// Takes its place in the queue's order. On a CPU that means waiting for what is queued, and then computing, except
/// that a product with weights goes by Queue::on_host.
using Call = std::function<void(ocl::Queue&, Buffers)>;

/// The runtime and the workspace must outlast the call.
Call prepare(const selector::LibraryWork& work, const ocl::Runtime& runtime, Workspace& workspace);

/// Has oneDNN build what `prepare` needs, without allocating for it. It throws a BuildError if that fails.
void build(const selector::LibraryWork& work, const ocl::Runtime& runtime);

}  // namespace nibble::onednn
