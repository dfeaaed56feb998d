#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t most_splits = 32;
constexpr std::int64_t cpu_block = 64;
/// The fewest rows of a prompt that a work-group takes, and on a GPU the fewest keys in a block.
constexpr std::int64_t least = 4;

std::int64_t group_size(const DeviceCaps& device) { return device.gpu ? plain_group_size(device) : 1; }

std::int64_t local_bytes(const Attention& attention, const DeviceCaps& device, std::int64_t rows, std::int64_t block) {
  const std::int64_t widest = std::max(attention.head_dim, attention.value_dim);
  const std::int64_t values = device.gpu ? block * (widest + 4) : rows * attention.value_dim;
  return 4 * (rows * (attention.head_dim + block + 8) + values) + 64;
}

bool fits(const Attention& attention, const DeviceCaps& device, std::int64_t rows, std::int64_t block = least) {
  return local_bytes(attention, device, rows, device.gpu ? block : cpu_block) <= device.local_memory;
}

/// The rows, or the keys, whose values take a quarter of the registers of a GPU's work-group.
std::int64_t held_in_registers(const Attention& attention, const DeviceCaps& device) {
  const std::int64_t most = group_size(device) * device.lane_registers / 4 / attention.value_dim;
  return std::clamp<std::int64_t>(power_of_two_below(most), least, 32);
}

std::int64_t prompt_rows(const Attention& attention, const DeviceCaps& device) {
  std::int64_t rows = device.gpu ? held_in_registers(attention, device) : 16;
  while (rows > least && !fits(attention, device, rows, rows)) rows /= 2;
  return rows;
}

Verdict accepts(const Attention& attention, const DeviceCaps& device) {
  if (!fits(attention, device, least)) {
    return refuse("heads of {} and {} elements do not fit in local memory", attention.head_dim, attention.value_dim);
  }
  return accept(Priority::general);
}

Launch tiled_launch(const Attention& attention, const DeviceCaps& device, std::int64_t rows) {
  const std::int64_t items = group_size(device);
  Launch launch = attention_launch(device.gpu ? "attention_staged" : "attention_tiled", attention, device,
                                   device.cooperative_tier(), items);
  const std::int64_t vector = std::gcd(std::gcd(attention.head_dim, attention.value_dim), device.gpu ? 4 : 16);
  launch.defines.integer("ROWS", rows).integer("VECTOR", vector);
  if (!device.gpu) {
    // Handing over costs about as much as a few hundred keys.
    launch.defines.integer("BLOCK", cpu_block).integer("SPLIT_GRANULE", 8 * cpu_block);
    return launch;
  }
  std::int64_t block = held_in_registers(attention, device);
  // Finding the scale of a new row of u8 takes registers too, while a block waits in them.
  if (attention.cache_type == DataType::u8 && device.lane_registers < 128) block = std::min<std::int64_t>(block, 16);
  while (block > least && !fits(attention, device, rows, block)) block /= 2;
  // An item takes several rows, and so reads local memory less often, only if that leaves no item without a job.
  const auto together = [&](std::int64_t jobs_a_row) {
    return std::gcd(rows, std::clamp<std::int64_t>(power_of_two_below(rows * jobs_a_row / items), 1, 4));
  };
  launch.defines.integer("BLOCK", block).integer("SCORE_ROWS", together(block));
  launch.defines.integer("VALUE_ROWS", together(attention.value_dim / vector));
  launch.defines.integer("MERGE_BATCH", device.lane_registers >= 128 ? 11 : 2);
  return launch;
}

Plan plan(const Attention& attention, const DeviceCaps& device, const Knobs& /*knobs*/) {
  const bool splits = can_split_tiled(attention, device);
  const std::int64_t rows = prompt_rows(attention, device);
  Plan plan;
  if (!splits || has_prompts(attention))
    add_rows(plan, tiled_launch(attention, device, rows), attention, device, rows, splits);
  if (splits) add_tiled_splits(plan, attention, device);
  return plan;
}

}  // namespace

bool can_split_tiled(const Attention& attention, const DeviceCaps& device) {
  return can_split_keys(attention) && fits(attention, device, head_group(attention));
}

void add_tiled_splits(Plan& plan, const Attention& attention, const DeviceCaps& device) {
  add_splits(plan, tiled_launch(attention, device, head_group(attention)), attention, 2 * device.compute_units,
             most_splits);
  Launch launch = std::get<Launch>(plan.items.back());
  const std::int64_t splits = launch.groups[0];
  if (splits == 1) return;
  // A second launch gets a work-group that has no keys, and only merges.
  if (!can_hand_over(device, launch.tier))
    plan.scratch_bytes.back() = plan.scratch_bytes.back() / splits * ++launch.groups[0];
  plan.items.pop_back();
  plan.add_with_handover(std::move(launch), 0, device);
}

extern const Kernel<Attention> attention_tiled{"attention_tiled", accepts, plan, nullptr, 1.5e-5};

}  // namespace nibble::selector
