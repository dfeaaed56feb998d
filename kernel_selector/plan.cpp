#include "kernel_selector/plan.hpp"

#include <fmt/core.h>

#include <cmath>

#include "base/arithmetic.hpp"

namespace nibble::selector {

Defines& Defines::integer(std::string_view name, std::int64_t value) { return text(name, std::to_string(value)); }

Defines& Defines::real(std::string_view name, float value) { return text(name, float_literal(value)); }

Defines& Defines::text(std::string_view name, std::string_view value) {
  text_.append("#define ").append(name).append(" ").append(value).append("\n");
  return *this;
}

std::string float_literal(float value) {
  if (std::isnan(value)) return "NAN";
  if (std::isinf(value)) return value > 0 ? "INFINITY" : "(-INFINITY)";
  return fmt::format("({:.8e}f)", value);
}

std::string_view opaque_type(std::int64_t bytes) {
  constexpr std::array<std::string_view, 7> names{"uchar", "ushort", "uint", "uint2", "uint4", "uint8", "uint16"};
  return names.at(static_cast<std::size_t>(std::countr_zero(static_cast<std::uint64_t>(bytes))));
}

Launch::Launch(std::string_view source, const DeviceCaps& device, Tier tier, std::int64_t group_size)
    : source(source), tier(tier), group_size(group_size) {
  const bool emulated = tier == Tier::ptx && device.ptx_emulated;
  const bool subgroups = tier == Tier::subgroups || emulated;
  const bool by_shfl = tier == Tier::subgroups && device.subgroups_by_shfl;
  if (subgroups && !by_shfl && !device.required_subgroup_size) assumed_lanes = device.lanes(tier);
  build_options = "-cl-std=" + (subgroups ? device.subgroup_language : "CL1.2");
  defines.integer("GROUP_SIZE", group_size)
      .integer("TIER", static_cast<int>(tier))
      .integer("SUBGROUP_SIZE", device.lanes(tier))
      .flag("REQUIRE_SUBGROUP_SIZE", subgroups && !by_shfl && device.required_subgroup_size)
      .flag("HAS_BLOCK_READS", subgroups && device.block_reads)
      .flag("SUBGROUPS_BY_SHFL", by_shfl)
      .flag("PTX_EMULATED", emulated);
}

void Launch::cover(std::int64_t items) { groups[0] = ceil_div(items, group_size); }

std::vector<Arg>& args_of(Item& item) {
  return std::visit([](auto& kind) -> std::vector<Arg>& { return kind.args; }, item);
}

Launch& Plan::add(Launch launch) { return std::get<Launch>(items.emplace_back(std::move(launch))); }

bool can_hand_over(const DeviceCaps& device, Tier tier) {
  return tier == Tier::ptx || (tier == Tier::subgroups && device.subgroups_by_shfl) || !device.atomics_language.empty();
}

void Plan::add_with_handover(Launch launch, std::size_t axis, const DeviceCaps& device) {
  if (!can_hand_over(device, launch.tier) && launch.groups.at(axis) > 1) {
    launch.defines.integer("HANDOVER_AXIS", static_cast<std::int64_t>(axis));
    const std::int64_t others = launch.groups[axis] - 1;
    add(launch).groups[axis] = others;
    launch.defines.integer("EARLIER_GROUPS", others);
    launch.groups[axis] = 1;
  } else if (launch.tier != Tier::ptx && !device.atomics_language.empty()) {
    launch.defines.flag("DEVICE_ATOMICS", true);
    launch.build_options = "-cl-std=" + device.atomics_language;
  }
  add(std::move(launch));
}

std::vector<Launch> Plan::launches() const {
  std::vector<Launch> result;
  for (const Item& item : items) {
    if (const auto* launch = std::get_if<Launch>(&item)) result.push_back(*launch);
  }
  return result;
}

Arg Plan::add_scratch(std::int64_t bytes) {
  scratch_bytes.push_back(bytes);
  return Arg::scratch(scratch_bytes.size() - 1);
}

std::int64_t plain_group_size(const DeviceCaps& device) {
  return std::min<std::int64_t>(device.gpu ? 256 : 16, power_of_two_below(device.max_group_size));
}

}  // namespace nibble::selector
