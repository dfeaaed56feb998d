#include "base/fail.hpp"
#include "graph/ocl/api.hpp"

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

/// What 64 work-items leave in the first word of a zeroed buffer; 0 if the source does not build.
cl_uint run_probe(const Device::Handle& device, std::string_view source, const std::string& options) {
  cl_int status = CL_SUCCESS;
  const cl::Program program(device.context, std::string(source), false, &status);
  check(status, "create a probe");
  if (program.build(device.device, (options + " -w").c_str()) != CL_SUCCESS) return 0;
  std::array<cl_uint, 128> words{};
  const cl::Buffer buffer(device.context, CL_MEM_COPY_HOST_PTR, sizeof(words), words.data(), &status);
  check(status, "allocate for a probe");
  const cl::CommandQueue queue(device.context, device.device, 0, &status);
  check(status, "create a queue");
  cl::Kernel kernel(program, "probe", &status);
  check(status, "create a probe");
  check(kernel.setArg(0, buffer), "set a probe's argument");
  check(queue.enqueueNDRangeKernel(kernel, cl::NullRange, 64, 64), "run a probe");
  check(queue.enqueueReadBuffer(buffer, CL_TRUE, 0, sizeof(cl_uint), words.data()), "read a probe's result");
  return words[0];
}

}  // namespace

void probe_capabilities(const Device::Handle& device, selector::DeviceCaps& caps) {
  std::string extensions;
  check(device.device.getInfo(CL_DEVICE_EXTENSIONS, &extensions), "query the device");
  const auto has = [&](std::string_view name) { return extensions.find(name) != std::string::npos; };
  caps.fp16 = has("cl_khr_fp16");

  if (has("cl_nv_device_attribute_query") && run_probe(device, ptx_probe, "") == 1) {
    cl_uint major = 0;
    cl_uint minor = 0;
    check(device.device.getInfo(CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV, &major), "query the compute capability");
    check(device.device.getInfo(CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV, &minor), "query the compute capability");
    caps.ptx = 10 * major + minor;
    if (major >= 9 && run_probe(device, bulk_probe, fmt::format("-DBYTES={}", bulk_local_memory)) == 1)
      caps.bulk_local_memory = bulk_local_memory;
  }

  if (!has("cl_khr_subgroups") && !has("cl_intel_subgroups")) return;
  const bool required = has("cl_intel_required_subgroup_size");
  const bool block_reads = has("cl_intel_subgroups_short") && has("cl_intel_subgroups_char");
  for (const std::string_view language : {"CL3.0", "CL2.0", "CL1.2"}) {
    const cl_uint size = run_probe(
        device, subgroup_probe,
        fmt::format("-cl-std={}{}{}", language, required ? " -DREQUIRE_16" : "", block_reads ? " -DBLOCK_READS" : ""));
    if (size == 0) continue;
    if (size > 64) return;
    // Without a required size, a CPU runtime picks one for each kernel, and the kernels need a constant.
    if (!required && !caps.gpu) return;
    caps.subgroup_size = size;
    caps.subgroup_language = language;
    caps.required_subgroup_size = required;
    caps.block_reads = block_reads;
    return;
  }
}

}  // namespace nibble::ocl
