#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t most_splits = 64;

Verdict accepts(const Attention& attention, const DeviceCaps& device) {
  if (const std::string reason = mma_refusal(attention, device); !reason.empty()) return refuse("{}", reason);
  return accept(Priority::specialised);
}

/// The warps of a work-group that fit, the best first.
std::vector<std::int64_t> warp_counts(const Attention& attention, const DeviceCaps& device, bool split) {
  std::vector<std::int64_t> counts;
  for (const std::int64_t warps : split ? std::array{8, 4, 2, 1} : std::array{2, 4, 8, 1}) {
    const bool fits = 32 * warps <= device.max_group_size &&
                      walk_local_bytes(attention, warps, split) + (split ? 64 : 0) <= device.local_memory;
    if (fits || (counts.empty() && warps == 1)) counts.push_back(warps);
  }
  return counts;
}

std::vector<Knobs> variants(const Attention& attention, const DeviceCaps& device) {
  std::vector<Knobs> all;
  for (const std::int64_t warps : warp_counts(attention, device, splits_keys(attention)))
    all.push_back({{"warps", warps}});
  return all;
}

Plan plan(const Attention& attention, const DeviceCaps& device, const Knobs& knobs) {
  const auto launch = [&](std::int64_t warps) {
    return attention_launch("attention_mma", attention, device, Tier::ptx, 32 * warps);
  };
  std::int64_t warps = knobs.at("warps");
  Plan plan;
  if (!splits_keys(attention)) {
    add_rows(plan, launch(warps), attention, device, 16 * warps, can_split_keys(attention));
    warps = warp_counts(attention, device, true).front();
  }
  // A compute unit's registers hold eight of these warps.
  if (can_split_keys(attention))
    add_splits(plan, launch(warps), attention, device.compute_units * 8 / warps, most_splits);
  return plan;
}

}  // namespace

extern const Kernel<Attention> attention_mma{"attention_mma", accepts, plan, variants, 1e-3};

}  // namespace nibble::selector
