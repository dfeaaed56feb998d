#pragma once

// The only header that shows OpenCL's types. It is heavy, so only .cpp files here and in graph/onednn/ include it.
#define CL_HPP_TARGET_OPENCL_VERSION 120
#define CL_HPP_MINIMUM_OPENCL_VERSION 120
#include <CL/opencl.hpp>
#include <atomic>
#include <future>
#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "graph/ocl/courier.hpp"
#include "graph/ocl/device.hpp"
#include "graph/ocl/fork.hpp"
#include "graph/ocl/queue.hpp"

namespace nibble::ocl {

/// Fails with the status's name unless it is CL_SUCCESS. `action` completes "cannot ...".
void check(cl_int status, std::string_view action);

/// One of the driver's objects. A forked child does not release it: that may wait for the parent's threads, or free
/// what the parent still uses on the device.
template <class Object>
struct Owned : Object {
  Owned(Object object = {}) : Object(std::move(object)) {}
  Owned(const Owned&) = default;
  Owned& operator=(const Owned&) = default;
  ~Owned() {
    if (driver_is_inherited()) (*this)() = nullptr;
  }
};

struct Event::Handle {
  Owned<cl::Event> event;
  Event start;
  /// Of its queue, for an event that the host waits for.
  std::shared_ptr<Courier> courier;
};

struct Program::Handle {
  Owned<cl::Program> program;
  std::string entry;
  std::string log;
};

struct Kernel::Handle {
  Owned<cl::Kernel> kernel;
  std::string name;
};

struct Queue::Handle {
  Owned<cl::CommandQueue> queue;
  std::shared_ptr<Courier> courier = std::make_shared<Courier>();

  ~Handle() {
    if (!driver_is_inherited()) courier->dismiss();
  }
};

struct Device::Handle {
  cl::Device device;
  cl::Platform platform;
  std::once_flag opened, offered;
  cl::Context context;
  /// NVIDIA's clCreateBufferNV, which can place a buffer in host memory.
  cl_mem (*create_placed_buffer)(cl_context, cl_mem_flags, cl_bitfield, std::size_t, void*, cl_int*) = nullptr;

  std::atomic<std::int64_t> live_bytes = 0;
  std::atomic<std::int64_t> peak_bytes = 0;

  std::mutex mutex;
  std::unordered_map<std::string, std::shared_future<Program>> programs;
  std::atomic<std::int64_t> programs_built = 0;
  /// Large transfers that are being enqueued, and those that were and may not have finished.
  std::atomic<int> large_transfers_starting = 0;
  std::vector<Event> large_transfers;
  /// The engine of graph/onednn/, if it serves this device.
  std::shared_ptr<void> library;
};

struct Buffer::Handle {
  Owned<cl::Buffer> buffer;
  std::size_t size = 0;
  std::uint64_t id = 0;
  /// The device whose memory count includes this buffer.
  Device::Handle* counted_by = nullptr;
  /// Copies of a constant that graph/onednn/ has rearranged. They go when the buffer does.
  std::shared_ptr<void> rearranged;
  /// The one mapping that all who read the whole buffer share. PoCL tells mappings apart by their pointer alone, so
  /// with one each, a request would end another's.
  struct {
    std::mutex mutex;
    int readers = 0;
    void* pointer = nullptr;
    Owned<cl::Event> ready;
  } reading;

  ~Handle() {
    if (counted_by != nullptr) counted_by->live_bytes -= static_cast<std::int64_t>(size);
  }
};

/// Empty if the driver gives none.
std::string binary_of(const cl::Program& program);

/// Nothing if the driver does not take the binary. `log` gets the build's log.
std::optional<cl::Program> from_binary(const Device::Handle& device, const std::string& binary,
                                       const std::string& options, std::string& log);

/// Fills in the capabilities that can only be found by building a kernel.
void probe_capabilities(const Device::Handle& device, selector::DeviceCaps& caps);

}  // namespace nibble::ocl
