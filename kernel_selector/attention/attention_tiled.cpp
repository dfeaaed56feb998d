#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t block = 64;
constexpr std::int64_t most_splits = 32;

std::int64_t local_bytes(const Attention& attention, std::int64_t rows) {
  return 4 * rows * (attention.head_dim + attention.value_dim + block + 3) + 64;
}

Verdict accepts(const Attention& attention, const DeviceCaps& device) {
  if (local_bytes(attention, 4) > device.local_memory) {
    return refuse("heads of {} and {} elements do not fit in local memory", attention.head_dim, attention.value_dim);
  }
  return accept(Priority::general);
}

Plan plan(const Attention& attention, const DeviceCaps& device, const Knobs& /*knobs*/) {
  const std::int64_t items = device.gpu ? std::min<std::int64_t>(128, power_of_two_below(device.max_group_size)) : 1;
  Launch launch = attention_launch("attention_tiled", attention, device, device.cooperative_tier(), items);
  const std::int64_t vector = std::gcd(std::gcd(attention.head_dim, attention.value_dim), device.gpu ? 4 : 16);
  launch.defines.integer("BLOCK", block).integer("VECTOR", vector);

  const std::int64_t group = head_group(attention);
  if (splits_keys(attention) && local_bytes(attention, group) <= device.local_memory) {
    launch.defines.integer("ROWS", group).integer("ROW_STEP", device.gpu ? 1 : group);
    // On a CPU, handing over costs about as much as a few hundred keys.
    launch.defines.integer("SPLIT_GRANULE", device.gpu ? block : 8 * block);
    return plan_splits(launch, attention, 2 * device.compute_units, most_splits);
  }
  const std::int64_t rows = local_bytes(attention, 16) <= device.local_memory ? 16 : 4;
  launch.defines.integer("ROWS", rows).integer("ROW_STEP", device.gpu ? 4 : rows);
  return plan_rows(launch, attention, device, rows);
}

}  // namespace

extern const Kernel<Attention> attention_tiled{"attention_tiled", accepts, plan, nullptr, 1.5e-5};

}  // namespace nibble::selector
