#include "graph/ocl/runtime.hpp"

#include <sys/mman.h>

#include <set>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "cl_kernels/sources.hpp"
#include "graph/ocl/api.hpp"
#include "graph/ocl/kernel_dump.hpp"
#include "graph/ocl/probe.hpp"
#include "graph/ocl/sm_90a.hpp"

namespace nibble::ocl {
namespace {

constexpr std::size_t most_programs = 4096;

std::string memory_key(const selector::Launch& launch) {
  return launch.source + launch.build_options + launch.defines.str();
}

/// A CPU's driver compiles in this process, and aborts if that runs out of memory, so large buffers leave it some.
bool host_has_room_for(std::size_t bytes) {
  constexpr std::size_t large = 1 << 20;
  constexpr std::size_t for_the_compiler = 64 << 20;
  if (bytes < large) return true;
  void* const room =
      mmap(nullptr, bytes + for_the_compiler, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return room != MAP_FAILED && munmap(room, bytes + for_the_compiler) == 0;
}

/// Without a required size, a compiler picks the sub-group size for each kernel.
Program checked(const Device::Handle& device, const selector::Launch& launch, const cl::Program& program,
                const std::string& log) {
  const std::int64_t lanes =
      launch.assumed_lanes > 0 ? subgroup_size_of(device, program, launch.source, launch.group_size) : 0;
  if (lanes != launch.assumed_lanes) {
    throw BuildError(fmt::format("the kernel {} is written for sub-groups of {}, and was built for {}", launch.source,
                                 launch.assumed_lanes, lanes));
  }
  return {std::make_shared<Program::Handle>(Program::Handle{program, launch.source, log})};
}

}  // namespace

std::string full_source(const selector::Launch& launch) {
  return fmt::format("// Build options: {}\n{}\n{}", launch.build_options, launch.defines.str(),
                     kernels::source(launch.source));
}

Runtime::Runtime(Device& device, Options options)
    : device_(&device),
      options_(std::move(options)),
      caps_(options_.device_caps.empty() ? device.caps() : with_overrides(device.caps(), options_.device_caps)),
      disk_(options_.cache_dir.empty() ? "" : options_.cache_dir / "programs") {}

Buffer Runtime::allocate(std::size_t bytes, Placement placement) const {
  static std::atomic<std::uint64_t> serial = 0;
  Device::Handle& device = device_->handle();
  // Whole vectors can then be read and filled at the end.
  const std::int64_t size = round_up(std::max<std::int64_t>(static_cast<std::int64_t>(bytes), 1), 64);
  if (size > caps_.max_allocation) {
    throw OutOfMemory(fmt::format("a buffer of {} bytes is needed, and the largest that {} allows is {}", bytes,
                                  caps_.name, caps_.max_allocation));
  }
  const bool on_host = !device_->caps().gpu;
  if (on_host && !host_has_room_for(bytes)) {
    throw OutOfMemory(fmt::format("out of host memory: {} more bytes are needed beside the {} in use on {}", bytes,
                                  device_->live_bytes(), caps_.name));
  }
  const auto handle = std::make_shared<Buffer::Handle>();
  handle->size = static_cast<std::size_t>(size);
  handle->id = ++serial;
  if (placement == Placement::device) {
    handle->counted_by = &device;
    const std::int64_t live = device.live_bytes += size;
    // Drivers allocate on first use, and would report the lack only then.
    if (live > caps_.global_memory) {
      throw OutOfMemory(fmt::format("out of device memory: {} more bytes are needed, and {} of the {} on {} are in use",
                                    bytes, live - size, caps_.global_memory, caps_.name));
    }
    for (std::int64_t peak = device.peak_bytes; peak < live && !device.peak_bytes.compare_exchange_weak(peak, live);) {
    }
  }
  cl_int status = CL_SUCCESS;
  if (placement == Placement::host_visible && device.create_placed_buffer != nullptr) {
    constexpr cl_bitfield in_host_memory = 1;
    handle->buffer = cl::Buffer(device.create_placed_buffer(device.context(), CL_MEM_READ_WRITE, in_host_memory,
                                                            handle->size, nullptr, &status));
  } else {
    // Without the flag PoCL allocates at the first use, and aborts if it cannot.
    const cl_mem_flags flags =
        CL_MEM_READ_WRITE | (placement == Placement::device && !on_host ? 0 : CL_MEM_ALLOC_HOST_PTR);
    handle->buffer = cl::Buffer(device.context, flags, handle->size, nullptr, &status);
  }
  if (status != CL_SUCCESS)
    check(status, fmt::format("allocate {} bytes beside the {} in use", bytes, device_->live_bytes()));
  return {handle};
}

Program Runtime::load_or_build(const selector::Launch& launch) const {
  Device::Handle& device = device_->handle();
  ++device.programs_built;
  const std::string source = full_source(launch);
  const selector::DeviceCaps& real = device_->caps();
  const std::string key = fmt::format("{}\n{}\n{}\n{}", real.platform, real.name, real.driver, source);
  // Warnings about vector arguments would reach the terminal with some compilers, so they are only for dumps.
  const bool dumping = !options_.dump_dir.empty();
  const std::string options = launch.build_options + (!dumping ? " -w" : real.ptx > 0 ? " -cl-nv-verbose" : "");
  std::string log;
  if (const auto binary = dumping ? std::nullopt : disk_.load(key)) {
    if (auto program = from_binary(device, *binary, options, log)) return checked(device, launch, *program, "");
  }

  cl_int status = CL_SUCCESS;
  cl::Program program(device.context, source, false, &status);
  check(status, "create a program");
  status = program.build(device.device, options.c_str());
  check(program.getBuildInfo(device.device, CL_PROGRAM_BUILD_LOG, &log), "read a build log");
  if (status != CL_SUCCESS) {
    dump_kernel(options_.dump_dir, launch, log);
    if (status == CL_OUT_OF_HOST_MEMORY) check(status, "build the kernel " + launch.source);
    throw BuildError(
        fmt::format("the kernel {} does not build on {} (status {}):\n{}", launch.source, caps_.name, status, log));
  }
  std::string binary = disk_.enabled() || launch.needs_sm_90a ? binary_of(program) : "";
  if (launch.needs_sm_90a) {
    // The first program lacks the marked instructions, so it must neither run nor be stored.
    binary = retarget_to_sm_90a(std::move(binary)).value_or("");
    const auto retargeted = binary.empty() ? std::nullopt : from_binary(device, binary, options, log);
    if (!retargeted) {
      dump_kernel(options_.dump_dir, launch, log);
      throw BuildError(
          fmt::format("the kernel {} does not build for sm_90a on {}:\n{}", launch.source, caps_.name, log));
    }
    program = *retargeted;
  }
  if (!binary.empty()) disk_.store(key, binary);
  dump_kernel(options_.dump_dir, launch, log);
  return checked(device, launch, program, log);
}

Program Runtime::program(const selector::Launch& launch) const {
  Device::Handle& device = device_->handle();
  const std::string key = memory_key(launch);
  std::unique_lock lock(device.mutex);
  if (const auto found = device.programs.find(key); found != device.programs.end()) {
    const std::shared_future<Program> future = found->second;
    lock.unlock();
    return future.get();
  }
  // Kernels in use keep their programs alive.
  if (device.programs.size() >= most_programs) device.programs.clear();
  std::promise<Program> promise;
  device.programs.emplace(key, promise.get_future());
  lock.unlock();
  try {
    Program program = load_or_build(launch);
    promise.set_value(program);
    return program;
  } catch (const BuildError&) {
    // It is kept, since every layer of a model would try again.
    promise.set_exception(std::current_exception());
    throw;
  } catch (...) {
    promise.set_exception(std::current_exception());
    lock.lock();
    device.programs.erase(key);
    throw;
  }
}

void Runtime::build(std::span<const selector::Plan* const> plans) const {
  Device::Handle& device = device_->handle();
  std::vector<const selector::Launch*> missing;
  std::set<std::string> seen;
  for (const selector::Plan* plan : plans) {
    for (const selector::Item& item : plan->items) {
      const auto* launch = std::get_if<selector::Launch>(&item);
      if (launch == nullptr) continue;
      const auto [key, is_new] = seen.insert(memory_key(*launch));
      const std::scoped_lock lock(device.mutex);
      if (is_new && (!device.programs.contains(*key) || !options_.dump_dir.empty())) missing.push_back(launch);
    }
  }
  std::mutex progress_mutex;
  std::size_t done = 0;
  parallel_for(missing.size(), worker_count(missing.size(), 8), [&](std::size_t job, std::size_t /*worker*/) {
    try {
      dump_kernel(options_.dump_dir, *missing[job], program(*missing[job]).handle->log);
    } catch (const BuildError&) {
      // Whoever needs the program gets the error from `program`.
    }
    const std::scoped_lock lock(progress_mutex);
    if (options_.progress) options_.progress("Building kernels", ++done, missing.size());
  });
}

}  // namespace nibble::ocl
