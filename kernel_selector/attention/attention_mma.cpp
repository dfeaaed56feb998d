#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t most_splits = 64;
/// So many of this kernel's warps fit in a compute unit's registers.
constexpr std::int64_t resident_warps = 8;

Verdict accepts(const Attention& attention, const DeviceCaps& device) {
  if (const std::string reason = mma_refusal(attention, device); !reason.empty()) return refuse("{}", reason);
  return accept(Priority::specialised);
}

/// The work-groups of one KV head that run at once.
std::int64_t slots_for(const Attention& attention, const DeviceCaps& device, std::int64_t warps) {
  return std::max<std::int64_t>(1, device.compute_units * (resident_warps / warps) / attention.kv_heads);
}

/// The warps of a work-group that fit, the best first.
std::vector<std::int64_t> warp_counts(const Attention& attention, const DeviceCaps& device, bool split) {
  std::vector<std::int64_t> counts;
  for (const std::int64_t warps : split ? std::array{8, 4, 2, 1} : std::array{2, 4, 8, 1}) {
    const bool fits = 32 * warps <= device.max_group_size &&
                      walk_local_bytes(attention, warps, split) + (split ? 64 : 0) <= device.local_memory;
    if (fits || (counts.empty() && warps == 1)) counts.push_back(warps);
  }
  // Large work-groups have less to merge, but all should start at once. With fewer than four warps, too many
  // rows wait to be rotated and appended.
  if (split) {
    const auto best = std::ranges::find_if(counts, [&](std::int64_t warps) {
      return warps <= 4 || decoding_count(attention) <= slots_for(attention, device, warps);
    });
    if (best != counts.end()) std::rotate(counts.begin(), best, best + 1);
  }
  return counts;
}

void add_shares(Plan& plan, Attention attention, const DeviceCaps& device, std::int64_t warps) {
  const std::int64_t sequences = decoding_count(attention);
  const std::int64_t slots = std::min(slots_for(attention, device, warps), sequences * most_splits);
  const bool has_counters = sequences * attention.kv_heads <= max_counters;
  attention.geometry.decoding = static_cast<std::int32_t>(sequences);
  attention.geometry.slots = static_cast<std::int32_t>(slots);
  Launch launch = attention_launch("attention_mma", attention, device, Tier::ptx, 32 * warps);
  launch.defines.integer("SPLITS", has_counters ? most_splits : 1).flag("APPENDS", true);
  launch.groups[0] = has_counters ? std::max(slots, 2 * sequences) : sequences;
  launch.args[partials_arg] = plan.add_scratch(launch.groups[0] * attention.kv_heads * partial_bytes(attention));
  plan.add(std::move(launch));
}

std::vector<Knobs> variants(const Attention& attention, const DeviceCaps& device) {
  std::vector<Knobs> all;
  for (const std::int64_t warps : warp_counts(attention, device, splits_keys(attention)))
    all.push_back({{"warps", warps}});
  return all;
}

Plan plan(const Attention& attention, const DeviceCaps& device, const Knobs& knobs) {
  const std::int64_t warps = knobs.at("warps");
  Plan plan;
  if (splits_keys(attention)) {
    add_shares(plan, attention, device, warps);
    return plan;
  }
  add_rows(plan, attention_launch("attention_mma", attention, device, Tier::ptx, 32 * warps), attention, device,
           16 * warps, can_split_keys(attention));
  if (can_split_keys(attention)) add_mma_splits(plan, attention, device);
  return plan;
}

}  // namespace

void add_mma_splits(Plan& plan, const Attention& attention, const DeviceCaps& device) {
  add_shares(plan, attention, device, warp_counts(attention, device, true).front());
}

extern const Kernel<Attention> attention_mma{"attention_mma", accepts, plan, variants, 1e-3};

}  // namespace nibble::selector
