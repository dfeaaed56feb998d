#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t most_splits = 64;

Verdict accepts(const Attention& attention, const DeviceCaps& device) {
  if (const std::string reason = mma_refusal(attention, device); !reason.empty()) return refuse("{}", reason);
  return accept(Priority::specialised);
}

std::int64_t local_bytes(const Attention& attention, std::int64_t warps) {
  const bool split = splits_keys(attention);
  return walk_local_bytes(attention, warps, split) + (split ? 64 : 0);
}

std::vector<Knobs> variants(const Attention& attention, const DeviceCaps& device) {
  std::vector<Knobs> all;
  for (const std::int64_t warps : splits_keys(attention) ? std::array{8, 4, 2, 1} : std::array{2, 4, 8, 1}) {
    const bool fits = 32 * warps <= device.max_group_size && local_bytes(attention, warps) <= device.local_memory;
    if (fits || all.size() + static_cast<std::size_t>(warps) == 1) all.push_back({{"warps", warps}});
  }
  return all;
}

Plan plan(const Attention& attention, const DeviceCaps& device, const Knobs& knobs) {
  const std::int64_t warps = knobs.at("warps");
  const Launch launch = attention_launch("attention_mma", attention, device, Tier::ptx, 32 * warps);
  if (!splits_keys(attention)) return plan_rows(launch, attention, device, 16 * warps);
  // A compute unit's registers hold eight of these warps.
  return plan_splits(launch, attention, device.compute_units * 8 / warps, most_splits);
}

}  // namespace

extern const Kernel<Attention> attention_mma{"attention_mma", accepts, plan, variants, 1e-3};

}  // namespace nibble::selector
