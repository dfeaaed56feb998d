#include "kernel_selector/attention/common.hpp"
#include "kernel_selector/xmx.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t block = 32;

/// The elements of a value whose sums a lane can hold. A work-group for each such part repeats the scores.
std::int64_t value_part(const Attention& attention) {
  std::int64_t part = std::min<std::int64_t>(attention.value_dim, 128);
  while (attention.value_dim % part != 0) part -= 8;
  return part;
}

std::int64_t local_bytes(const Attention& attention, std::int64_t rows) {
  return rows * (2 * attention.head_dim + 4) + block * (2 * attention.head_dim + 2 * value_part(attention) + 8);
}

Verdict accepts(const Attention& attention, const DeviceCaps& device) {
  if (const std::string reason = xmx_refusal(device); !reason.empty()) return refuse("{}", reason);
  if (attention.cache_type.value_or(DataType::f32) == DataType::f32) return refuse("it reads an f16 or u8 KV cache");
  if (splits_keys(attention)) return refuse("one query would leave its matrices empty");
  if (attention.head_dim % 16 != 0 || attention.value_dim % 16 != 0 || attention.head_dim > 256 ||
      local_bytes(attention, device.xmx) > device.local_memory) {
    return refuse("heads of {} and {} elements; it takes multiples of 16 up to 256 that fit in local memory",
                  attention.head_dim, attention.value_dim);
  }
  return accept(Priority::specialised);
}

std::vector<Knobs> variants(const Attention& attention, const DeviceCaps& device) {
  std::vector<Knobs> all;
  for (std::int64_t subgroups = most_xmx_subgroups(device); subgroups > 0; subgroups /= 2) {
    if (local_bytes(attention, subgroups * device.xmx) <= device.local_memory)
      all.push_back({{"subgroups", subgroups}});
  }
  return all;
}

Plan plan(const Attention& attention, const DeviceCaps& device, const Knobs& knobs) {
  const std::int64_t rows = knobs.at("subgroups") * device.xmx;
  const std::int64_t part = value_part(attention);
  Launch launch = attention_launch("attention_xmx", attention, xmx_view(device), Tier::subgroups, rows);
  launch.defines.integer("PART", part);
  use_xmx(launch, device, part + 2 * block);
  const bool splits = can_split_tiled(attention, device);
  Plan plan;
  add_rows(plan, launch, attention, device, rows, splits);
  std::get<Launch>(plan.items.back()).groups[0] *= attention.value_dim / part;
  if (splits) add_tiled_splits(plan, attention, device);
  return plan;
}

}  // namespace

extern const Kernel<Attention> attention_xmx{"attention_xmx", accepts, plan, variants, 1e-3};

}  // namespace nibble::selector
