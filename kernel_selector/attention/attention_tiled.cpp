#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t block = 64;
constexpr std::int64_t most_splits = 32;

std::int64_t local_bytes(const Attention& attention, std::int64_t rows) {
  return 4 * rows * (attention.head_dim + attention.value_dim + block + 3) + 12 * block + 64;
}

Verdict accepts(const Attention& attention, const DeviceCaps& device) {
  if (local_bytes(attention, 4) > device.local_memory) {
    return refuse("heads of {} and {} elements do not fit in local memory", attention.head_dim, attention.value_dim);
  }
  return accept(Priority::general);
}

Launch tiled_launch(const Attention& attention, const DeviceCaps& device, std::int64_t rows, std::int64_t row_step) {
  const std::int64_t items = device.gpu ? std::min<std::int64_t>(128, power_of_two_below(device.max_group_size)) : 1;
  Launch launch = attention_launch("attention_tiled", attention, device, device.cooperative_tier(), items);
  const std::int64_t vector = std::gcd(std::gcd(attention.head_dim, attention.value_dim), device.gpu ? 4 : 16);
  launch.defines.integer("BLOCK", block).integer("VECTOR", vector);
  launch.defines.integer("ROWS", rows).integer("ROW_STEP", device.gpu ? row_step : rows);
  return launch;
}

Plan plan(const Attention& attention, const DeviceCaps& device, const Knobs& /*knobs*/) {
  const bool splits = can_split_tiled(attention, device);
  const std::int64_t rows = local_bytes(attention, 16) <= device.local_memory ? 16 : 4;
  Plan plan;
  if (!splits || has_prompts(attention))
    add_rows(plan, tiled_launch(attention, device, rows, 4), attention, device, rows, splits);
  if (splits) add_tiled_splits(plan, attention, device);
  return plan;
}

}  // namespace

bool can_split_tiled(const Attention& attention, const DeviceCaps& device) {
  return can_split_keys(attention) && local_bytes(attention, head_group(attention)) <= device.local_memory;
}

void add_tiled_splits(Plan& plan, const Attention& attention, const DeviceCaps& device) {
  Launch launch = tiled_launch(attention, device, head_group(attention), 1);
  // On a CPU, handing over costs about as much as a few hundred keys.
  launch.defines.integer("SPLIT_GRANULE", device.gpu ? block : 8 * block);
  add_splits(plan, launch, attention, 2 * device.compute_units, most_splits);
}

extern const Kernel<Attention> attention_tiled{"attention_tiled", accepts, plan, nullptr, 1.5e-5};

}  // namespace nibble::selector
