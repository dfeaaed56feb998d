#include "base/fail.hpp"
#include "graph/ocl/api.hpp"
#include "graph/ocl/sm_90a.hpp"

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
cl_uint run_probe(const Device::Handle& device, const std::optional<cl::Program>& program, std::size_t items) {
  if (!program) return 0;
  cl_int status = CL_SUCCESS;
  std::array<cl_uint, 128> words{};
  const cl::Buffer buffer(device.context, CL_MEM_COPY_HOST_PTR, sizeof(words), words.data(), &status);
  check(status, "allocate for a probe");
  const cl::CommandQueue queue(device.context, device.device, 0, &status);
  check(status, "create a queue");
  cl::Kernel kernel(*program, "probe", &status);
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
    // Later compute capabilities lack the instruction.
    caps.wgmma = caps.ptx == 90 && runs_wgmma(device);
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
