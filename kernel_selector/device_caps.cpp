#include "kernel_selector/device_caps.hpp"

#include <nlohmann/json.hpp>

#include "base/fail.hpp"

namespace nibble::selector {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeviceCaps, name, platform, driver, gpu, compute_units, max_group_size, local_memory,
                                   global_memory, max_allocation, cache_size, vector_width, unified_memory, fp16,
                                   subgroup_size, subgroup_language, required_subgroup_size, block_reads, ptx,
                                   bulk_local_memory, extended_local_memory, wgmma, ptx_emulated, host_visible_memory,
                                   onednn, lane_registers, atomics_language, subgroups_by_shfl, xmx, xmx_emulated,
                                   xmx_fault)

std::string_view to_string(Tier tier) {
  return tier == Tier::ptx ? "ptx" : tier == Tier::subgroups ? "subgroups" : "portable";
}

Tier DeviceCaps::tier() const { return ptx > 0 ? Tier::ptx : subgroup_size > 0 ? Tier::subgroups : Tier::portable; }

std::int64_t DeviceCaps::lanes(Tier tier) const {
  return tier == Tier::ptx ? 32 : tier == Tier::subgroups ? subgroup_size : 1;
}

std::string to_json(const DeviceCaps& device) {
  return nlohmann::json(device).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

DeviceCaps with_overrides(DeviceCaps device, std::string_view json) {
  try {
    nlohmann::json merged = device;
    const auto overrides = nlohmann::json::parse(json);
    if (!overrides.is_object()) fail("a device description must be a JSON object");
    for (const auto& [key, value] : overrides.items()) {
      // `nibble devices --json` adds these two, and its entries are meant to be fed back.
      if (key == "id" || key == "tier") continue;
      if (!merged.contains(key)) fail("the device description has an unknown key '{}'", key);
      merged[key] = value;
    }
    device = merged.get<DeviceCaps>();
  } catch (const nlohmann::json::exception& error) {
    fail("the device description is not valid: {}", error.what());
  }
  const auto within = [](std::int64_t value, std::int64_t low, std::int64_t high) {
    return low <= value && value <= high;
  };
  if (!within(device.compute_units, 1, 1 << 16) || !within(device.max_group_size, 64, 1 << 20) ||
      !within(device.local_memory, 16384, std::int64_t{1} << 40) || !within(device.subgroup_size, 0, 64)) {
    fail("a device needs compute_units >= 1, max_group_size >= 64, local_memory >= 16384 and subgroup_size <= 64");
  }
  if (device.xmx != 0 && device.xmx != 8 && device.xmx != 16) fail("xmx must be 0, 8 or 16, not {}", device.xmx);
  if (device.subgroups_by_shfl && (device.subgroup_size % 16 != 0 || device.subgroup_size > 32))
    fail("with subgroups_by_shfl, subgroup_size must be 0, 16 or 32, not {}", device.subgroup_size);
  for (const std::string& language : {device.subgroup_language, device.atomics_language}) {
    if (!language.empty() && language != "CL1.2" && language != "CL2.0" && language != "CL3.0")
      fail("a language must be CL1.2, CL2.0 or CL3.0, not '{}'", language);
  }
  return device;
}

}  // namespace nibble::selector
