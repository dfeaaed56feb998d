#include <algorithm>
#include <cstdlib>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "graph/ocl/api.hpp"
#include "graph/ocl/probe.hpp"
#include "graph/ocl/ranking.hpp"

namespace nibble::ocl {
namespace {

template <cl_device_info name>
auto query(const cl::Device& device) {
  cl_int status = CL_SUCCESS;
  auto value = device.getInfo<name>(&status);
  check(status, "query the device");
  return value;
}

template <cl_device_info name>
std::int64_t query_number(const cl::Device& device) {
  return static_cast<std::int64_t>(query<name>(device));
}

std::string clean(const std::string& text) { return std::string(trim(text.c_str())); }

selector::DeviceCaps query_capabilities(const cl::Platform& platform, const cl::Device& device) {
  selector::DeviceCaps caps;
  check(platform.getInfo(CL_PLATFORM_NAME, &caps.platform), "query the platform");
  caps.platform = clean(caps.platform);
  caps.name = clean(query<CL_DEVICE_NAME>(device));
  caps.driver = clean(query<CL_DRIVER_VERSION>(device));
  caps.gpu = (query<CL_DEVICE_TYPE>(device) & (CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_ACCELERATOR)) != 0;
  caps.compute_units = query_number<CL_DEVICE_MAX_COMPUTE_UNITS>(device);
  caps.max_group_size = query_number<CL_DEVICE_MAX_WORK_GROUP_SIZE>(device);
  caps.local_memory = query_number<CL_DEVICE_LOCAL_MEM_SIZE>(device);
  caps.global_memory = query_number<CL_DEVICE_GLOBAL_MEM_SIZE>(device);
  caps.max_allocation = query_number<CL_DEVICE_MAX_MEM_ALLOC_SIZE>(device);
  caps.cache_size = query_number<CL_DEVICE_GLOBAL_MEM_CACHE_SIZE>(device);
  caps.vector_width = query_number<CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT>(device);
  cl_bool unified = CL_FALSE;
  check(device.getInfo(CL_DEVICE_HOST_UNIFIED_MEMORY, &unified), "query the device");
  caps.unified_memory = unified == CL_TRUE;
  const Features features = query_features(device);
  caps.fp16 = features.has("cl_khr_fp16");
  caps.lane_registers = features.lane_registers();
  caps.atomics_language = features.atomics_language();
  return caps;
}

std::vector<cl::Platform> find_platforms() {
  // Some loaders cut this list at its first colon, in place, which would hide devices from a child process.
  char* const drivers = std::getenv("OCL_ICD_FILENAMES");
  const std::string whole = drivers != nullptr ? drivers : "";
  std::vector<cl::Platform> platforms;
  // The loader reports an error when no driver is installed, and so does a driver whose hardware is absent.
  if (cl::Platform::get(&platforms) != CL_SUCCESS) platforms.clear();
  if (drivers != nullptr && drivers != whole) std::ranges::copy(whole, drivers);
  return platforms;
}

void open(Device::Handle& device, selector::DeviceCaps& caps) {
  cl_int status = CL_SUCCESS;
  device.context = cl::Context(device.device, nullptr, nullptr, nullptr, &status);
  check(status, fmt::format("open {}", caps.name));
  if (query<CL_DEVICE_EXTENSIONS>(device.device).find("cl_nv_create_buffer") != std::string::npos) {
    device.create_placed_buffer = reinterpret_cast<decltype(device.create_placed_buffer)>(
        clGetExtensionFunctionAddressForPlatform(device.platform(), "clCreateBufferNV"));
  }
  caps.host_visible_memory = caps.unified_memory || device.create_placed_buffer != nullptr;
  probe_capabilities(device, caps);
}

}  // namespace

const std::string_view no_device_advice =
    "no OpenCL device was found. Install your GPU's OpenCL driver (intel-opencl-icd for Intel, the vendor's driver for "
    "NVIDIA and AMD), or run on the CPU with PoCL: apt install pocl-opencl-icd";

std::size_t Buffer::size() const { return handle ? handle->size : 0; }

std::uint64_t Buffer::id() const { return handle ? handle->id : 0; }

std::vector<Device*> Device::discover() {
  note_driver_started();
  std::vector<Device*> devices;
  for (const cl::Platform& platform : find_platforms()) {
    std::vector<cl::Device> found;
    if (platform.getDevices(CL_DEVICE_TYPE_ALL, &found) != CL_SUCCESS) continue;
    for (const cl::Device& device : found) {
      if (query<CL_DEVICE_AVAILABLE>(device) == CL_FALSE || query<CL_DEVICE_COMPILER_AVAILABLE>(device) == CL_FALSE)
        continue;
      // Never freed: drivers may be unloaded before static destructors run.
      auto* handle = new Handle;
      handle->device = device;
      handle->platform = platform;
      devices.push_back(new Device(handle, query_capabilities(platform, device)));
    }
  }
  std::ranges::stable_sort(devices, ranks_before, [](const Device* device) {
    const cl::Device& found = device->handle_->device;
    return Standing{device->caps_, query<CL_DEVICE_VENDOR_ID>(found),
                    query_number<CL_DEVICE_MAX_CLOCK_FREQUENCY>(found)};
  });
  std::array<int, 2> counts{};
  for (Device* device : devices) {
    device->id_ = fmt::format("{}.{}", device->caps_.gpu ? "GPU" : "CPU", counts[device->caps_.gpu ? 1 : 0]++);
  }
  return devices;
}

const std::vector<Device*>& Device::all() {
  require_own_driver();
  static const auto* devices = new std::vector<Device*>(discover());
  return *devices;
}

Device& Device::find(std::string_view id) {
  if (all().empty()) throw Error(std::string(no_device_advice));
  std::string wanted = lower_case(id);
  if (wanted.empty() || wanted == "auto") return *all().front();
  if (wanted.find('.') == std::string::npos) wanted += ".0";
  std::vector<std::string> known;
  for (Device* device : all()) {
    if (lower_case(device->id_) == wanted) return *device;
    known.push_back(fmt::format("{} ({})", device->id_, device->caps_.name));
  }
  fail("there is no OpenCL device {}; this machine has {}", id, join(known));
}

Device::Handle& Device::handle() {
  require_own_driver();
  std::call_once(handle_->opened, [&] { open(*handle_, caps_); });
  return *handle_;
}

const selector::DeviceCaps& Device::caps() {
  handle();
  return caps_;
}

void Device::offer_to_library(bool (*open)(Handle& device, bool gpu)) {
  std::call_once(handle().offered, [&] { caps_.onednn = open(*handle_, caps_.gpu); });
}

std::int64_t Device::live_bytes() const { return handle_->live_bytes; }

std::int64_t Device::peak_bytes() const { return handle_->peak_bytes; }

void Device::reset_peak_bytes() { handle_->peak_bytes = live_bytes(); }

std::int64_t Device::programs_built() const { return handle_->programs_built; }

}  // namespace nibble::ocl
