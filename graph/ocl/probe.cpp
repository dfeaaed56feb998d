#include "graph/ocl/probe.hpp"

#include <dlfcn.h>

#include <algorithm>

#include "base/fail.hpp"
#include "graph/ocl/api.hpp"
#include "graph/ocl/runtime.hpp"
#include "graph/ocl/sm_90a.hpp"
#include "kernel_selector/xmx.hpp"

namespace nibble::ocl {
namespace {

constexpr std::string_view ptx_probe = R"(
kernel void probe(global uint* out) {
  uint x = get_local_id(0);
  asm volatile("fence.acq_rel.gpu;");
  asm volatile("shfl.sync.idx.b32 %0, %0, 1, 31, 0xffffffff;" : "+r"(x));
  if (get_local_id(0) == 0) *out = x;
})";

// A work-group can have 227 KiB at compute capability 9.0, of which the compiler takes a few bytes.
constexpr std::int64_t bulk_local_memory = 231424;
constexpr std::string_view bulk_probe = R"(
kernel void probe(global uint* out) {
  local uint4 words[BYTES / 16];
  if (get_local_id(0) != 0) return;
  const uint arrival = (size_t)words, last = (size_t)(words + BYTES / 16 - 1);
  uint done = 0;
  words[BYTES / 16 - 1] = 7;
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\nfence.proxy.async;\n"
               "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 16;\n"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], 16, [%0];"
               :: "r"(arrival), "r"(last), "l"(out + 32) : "memory");
  for (int i = 0; i < 10000 && !done; ++i) {
    asm volatile("{.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;\nselp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(arrival) : "memory");
  }
  *out = done + words[BYTES / 16 - 1].x;
})";

// Every card of compute capability 8 allows 99 KiB or more, but OpenCL reports 48.
constexpr std::int64_t extended_local_memory = 98304;
constexpr std::string_view extended_probe = R"(
kernel void probe(global uint* out) {
  local uint4 words[BYTES / 16];
  if (get_local_id(0) != 0) return;
  words[0] = 1, words[BYTES / 16 - 1] = 7;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;\ncp.async.wait_all;"
               :: "r"((uint)(size_t)(words + BYTES / 16 - 1)), "l"(out + 32) : "memory");
  *out = words[0].x + words[BYTES / 16 - 1].x;
})";

// It gives 16, the sum of that many products of ones, if the marked instructions have run.
constexpr std::string_view wgmma_probe = R"(
kernel void probe(global uint* out) {
  local uint b[128] __attribute__((aligned(128)));
  const uint ones = 0x3c003c00 + out[32];
  b[get_local_id(0)] = ones;
  asm volatile("fence.proxy.async;" ::: "memory");
  barrier(CLK_LOCAL_MEM_FENCE);
  const ulong descriptor = ((ulong)b & 0x3ffff) >> 4 | 8ul << 16 | 16ul << 32;
  float c0 = 0, c1 = 0, c2 = 0, c3 = 0;
  asm volatile("//sm_90a wgmma.fence.sync.aligned;\n"
               "//sm_90a wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, {%4,%4,%4,%4}, %5, 1, 1, 1, 0;\n"
               "//sm_90a wgmma.commit_group.sync.aligned;\n"
               "//sm_90a wgmma.wait_group.sync.aligned 0;\n"
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(ones), "l"(descriptor) : "memory");
  if (get_local_id(0) == 0) *out = (c0 + c1 + c2 + c3) / 4;
})";

// It gives the size, or more than 64 unless each sub-group can take a path of its own. PoCL 6 lists sub-groups, but
// makes their functions barriers of the whole work-group.
constexpr std::string_view subgroup_probe = R"(
#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
#ifdef REQUIRE_16
__attribute__((intel_reqd_sub_group_size(16)))
#endif
kernel __attribute__((reqd_work_group_size(64, 1, 1))) void probe(global uint* out) {
  uint size = sub_group_broadcast(sub_group_reduce_add(1u), 0);
#ifdef BLOCK_READS
  size += intel_sub_group_block_read(out + 32) + intel_sub_group_block_read_us((global ushort*)(out + 32)) +
          intel_sub_group_block_read_uc((global uchar*)(out + 32));
#endif
  const uint rounds = get_sub_group_id() + 1;
  uint total = 0;
  for (uint round = 0; round < rounds; ++round) total += sub_group_reduce_max(round + get_sub_group_local_id());
  atomic_or(out, total == rounds * (rounds - 1) / 2 + rounds * (size - 1) ? size : 128);
})";

std::optional<cl::Program> build_probe(const Device::Handle& device, std::string_view source,
                                       const std::string& options) {
  cl_int status = CL_SUCCESS;
  const cl::Program program(device.context, std::string(source), false, &status);
  check(status, "create a probe");
  return program.build(device.device, (options + " -w").c_str()) == CL_SUCCESS ? std::optional(program) : std::nullopt;
}

/// What one work-group leaves in the first word of a zeroed buffer; 0 without a program.
cl_uint run_probe(const Device::Handle& device, const std::optional<cl::Program>& program, std::size_t items,
                  const std::string& name = "probe") {
  if (!program) return 0;
  cl_int status = CL_SUCCESS;
  std::array<cl_uint, 128> words{};
  const cl::Buffer buffer(device.context, CL_MEM_COPY_HOST_PTR, sizeof(words), words.data(), &status);
  check(status, "allocate for a probe");
  const cl::CommandQueue queue(device.context, device.device, 0, &status);
  check(status, "create a queue");
  cl::Kernel kernel(*program, name.c_str(), &status);
  check(status, "create a probe");
  check(kernel.setArg(0, buffer), "set a probe's argument");
  check(queue.enqueueNDRangeKernel(kernel, cl::NullRange, items, items), "run a probe");
  check(queue.enqueueReadBuffer(buffer, CL_TRUE, 0, sizeof(cl_uint), words.data()), "read a probe's result");
  return words[0];
}

cl_uint run_probe(const Device::Handle& device, std::string_view source, const std::string& options) {
  return run_probe(device, build_probe(device, source, options), 64);
}

bool runs_wgmma(const Device::Handle& device) {
  const auto program = build_probe(device, wgmma_probe, "");
  const auto binary = program ? retarget_to_sm_90a(binary_of(*program)) : std::nullopt;
  std::string log;
  return binary && run_probe(device, from_binary(device, *binary, "-w", log), 128) == 16;
}

/// Leaves the value alone if the driver does not know the query.
template <class Value>
void ask(const cl::Device& device, cl_device_info name, Value& value) {
  Value answer{};
  if (device.getInfo(name, &answer) == CL_SUCCESS) value = answer;
}

void probe_ptx(const Device::Handle& device, selector::DeviceCaps& caps) {
  if (run_probe(device, ptx_probe, "") != 1) return;
  cl_uint major = 0;
  cl_uint minor = 0;
  check(device.device.getInfo(CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV, &major), "query the compute capability");
  check(device.device.getInfo(CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV, &minor), "query the compute capability");
  caps.ptx = 10 * major + minor;
  caps.subgroups_by_shfl = true;
  if (major >= 9 && run_probe(device, bulk_probe, fmt::format("-DBYTES={}", bulk_local_memory)) == 1)
    caps.bulk_local_memory = bulk_local_memory;
  try {
    if (major >= 8 && run_probe(device, extended_probe, fmt::format("-DBYTES={}", extended_local_memory)) == 1)
      caps.extended_local_memory = extended_local_memory;
  } catch (const Error&) {
    // A driver may build it, and only then refuse the launch.
  }
  // Later compute capabilities lack the instruction.
  caps.wgmma = caps.ptx == 90 && runs_wgmma(device);
}

void probe_subgroups(const Device::Handle& device, const Features& features, selector::DeviceCaps& caps) {
  const bool required =
      features.has("cl_intel_required_subgroup_size") && std::ranges::count(features.subgroup_sizes, 16) > 0;
  const bool block_reads = features.has("cl_intel_subgroups_short") && features.has("cl_intel_subgroups_char");
  // A CPU's compiler picks another size for nearly every kernel, and its wide vectors serve better anyway.
  if (!required && !caps.gpu) return;
  for (const std::string_view language : {"CL3.0", "CL2.0", "CL1.2"}) {
    const auto program = build_probe(
        device, subgroup_probe,
        fmt::format("-cl-std={}{}{}", language, required ? " -DREQUIRE_16" : "", block_reads ? " -DBLOCK_READS" : ""));
    const cl_uint size = run_probe(device, program, 64);
    if (!program || size == 0) continue;
    // Kernels that cannot demand the size must be checked for it.
    if (size > 64 || (!required && subgroup_size_of(device, *program, "probe", 64) != size)) return;
    caps.subgroup_size = size;
    caps.subgroup_language = language;
    // A later language has just failed to build.
    if (caps.atomics_language > language) caps.atomics_language = language == "CL1.2" ? "" : language;
    caps.required_subgroup_size = required;
    caps.block_reads = block_reads;
    return;
  }
}

}  // namespace

Features query_features(const cl::Device& device) {
  // The headers name these only for versions after 1.2.
  constexpr cl_device_info most_subgroups = 0x105c;
  constexpr cl_device_info atomics = 0x1063;
  constexpr cl_device_info fences = 0x1064;
  constexpr cl_device_info subgroup_sizes = 0x4108;
  Features features;
  check(device.getInfo(CL_DEVICE_EXTENSIONS, &features.extensions), "query the device");
  ask(device, CL_DEVICE_OPENCL_C_VERSION, features.language);
  ask(device, most_subgroups, features.most_subgroups);
  ask(device, atomics, features.atomics);
  ask(device, fences, features.fences);
  if (features.has("cl_intel_required_subgroup_size")) ask(device, subgroup_sizes, features.subgroup_sizes);
  return features;
}

std::int64_t subgroup_size_of(const Device::Handle& device, const cl::Program& program, const std::string& kernel,
                              std::int64_t group_size) {
  const Features features = query_features(device.device);
  void* address = clGetExtensionFunctionAddressForPlatform(device.platform(), "clGetKernelSubGroupInfoKHR");
  // OpenCL 2.1 has the same function, but an older loader must still be able to start this program.
  if (features.most_subgroups > 0 && !features.has("cl_khr_subgroups") && !features.has("cl_intel_subgroups"))
    address = dlsym(RTLD_DEFAULT, "clGetKernelSubGroupInfo");
  if (address == nullptr || !features.offers_subgroups()) return 0;
  using Query =
      cl_int (*)(cl_kernel, cl_device_id, cl_uint, std::size_t, const void*, std::size_t, void*, std::size_t*);
  cl_int status = CL_SUCCESS;
  const cl::Kernel built(program, kernel.c_str(), &status);
  check(status, "create the kernel " + kernel);
  const auto items = static_cast<std::size_t>(group_size);
  std::size_t size = 0;
  status = reinterpret_cast<Query>(address)(built(), device.device(), CL_KERNEL_MAX_SUB_GROUP_SIZE_FOR_NDRANGE_KHR,
                                            sizeof(items), &items, sizeof(size), &size, nullptr);
  return status == CL_SUCCESS ? static_cast<std::int64_t>(size) : 0;
}

std::string xmx_fault(const Device::Handle& device, const selector::Launch& probe) try {
  const auto program = build_probe(device, full_source(probe), probe.build_options);
  const cl_uint result = run_probe(device, program, static_cast<std::size_t>(probe.group_size), probe.source);
  if (result == 0) return "the probe of the XMX matrix built-in does not build";
  if (result == 1) return {};
  return fmt::format("the XMX matrix built-in differs from its specification in {} of a probe's {} sums", result - 1,
                     8 * probe.group_size);
} catch (const Error& error) {
  return fmt::format("the probe of the XMX matrix built-in fails: {}", error.what());
}

void probe_capabilities(const Device::Handle& device, selector::DeviceCaps& caps) {
  const Features features = query_features(device.device);
  if (features.has("cl_nv_device_attribute_query")) probe_ptx(device, caps);
  if (features.offers_subgroups() && caps.ptx == 0) probe_subgroups(device, features, caps);
  caps.xmx = features.xmx();
  if (!selector::xmx_refusal(caps).empty()) return;
  caps.xmx_fault = xmx_fault(device, selector::xmx_probe(caps));
  if (!caps.xmx_fault.empty()) caps.xmx = 0;
}

}  // namespace nibble::ocl
