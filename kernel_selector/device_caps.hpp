#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace nibble::selector {

/// How the lanes of a kernel cooperate. The values are those of cl_kernels/include/common.h.
enum class Tier : std::uint8_t { portable, subgroups, ptx };

std::string_view to_string(Tier tier);

/// All that selection knows of a device. It is queried or probed, never guessed from the name.
struct DeviceCaps {
  std::string name;
  std::string platform;
  std::string driver;
  bool gpu = false;
  std::int64_t compute_units = 1;
  std::int64_t max_group_size = 64;
  std::int64_t local_memory = 32768;
  std::int64_t global_memory = 0;
  std::int64_t max_allocation = 0;
  std::int64_t cache_size = 0;
  /// The floats in one of a CPU's vector registers.
  std::int64_t vector_width = 1;
  bool unified_memory = false;
  bool fp16 = false;
  /// The floats that each of a GPU's work-items can keep in registers, in sub-groups of 16 where there is a choice.
  std::int64_t lane_registers = 64;
  /// The -cl-std under which atomics and fences can have device scope; empty if the device promises none.
  std::string atomics_language;

  /// The size that kernels of the subgroups tier run with; 0 without sub-groups.
  std::int64_t subgroup_size = 0;
  /// The -cl-std under which sub-group functions build.
  std::string subgroup_language = "CL1.2";
  /// A kernel can demand that size. Otherwise each is checked for it once it is built.
  bool required_subgroup_size = false;
  bool block_reads = false;
  /// NVIDIA's `shfl.sync` stands in for the sub-group functions, if `ptx` is set to 0 and `subgroup_size` to 16 or 32.
  bool subgroups_by_shfl = false;

  /// The sub-group size of Intel's matrix units, 8 or 16; 0 without them.
  std::int64_t xmx = 0;
  /// Runs the XMX kernels on sub-group operations, slowly, to test them without such a GPU.
  bool xmx_emulated = false;
  /// Why `xmx` is 0 although the driver offers the matrix units.
  std::string xmx_fault;

  /// NVIDIA's compute capability, 90 for 9.0, if inline PTX builds; otherwise 0.
  std::int64_t ptx = 0;
  /// The local memory of a kernel that fills it by `cp.async.bulk`, which is more than OpenCL reports; 0 without those.
  std::int64_t bulk_local_memory = 0;
  /// The local memory of a kernel that fills it by `cp.async`, if a probe finds that to be more than OpenCL reports.
  std::int64_t extended_local_memory = 0;
  /// Programs can be rebuilt for sm_90a, whose `wgmma` instructions drive Hopper's tensor cores at their full rate.
  bool wgmma = false;
  /// Runs the ptx tier on Intel-style sub-groups of 32 lanes, slowly, to test its kernels without that GPU.
  bool ptx_emulated = false;
  /// Kernels can read and write pinned host memory.
  bool host_visible_memory = false;
  /// This build has oneDNN, and it runs on the device.
  bool onednn = false;

  Tier tier() const;
  /// The tier for kernels that run on any: on a CPU, wide vectors serve better than sub-groups.
  Tier cooperative_tier() const { return gpu ? tier() : Tier::portable; }
  std::int64_t lanes(Tier tier) const;
  bool has_mma() const { return ptx >= 80; }
};

std::string to_json(const DeviceCaps& device);

/// Replaces the capabilities that a JSON object names.
DeviceCaps with_overrides(DeviceCaps device, std::string_view json);

}  // namespace nibble::selector
