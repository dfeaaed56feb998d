#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t consumer_warps = 8;
constexpr std::int64_t producer_warps = 4;
constexpr std::int64_t block_rows = 16 * consumer_warps;

/// The layout of cl_kernels/attention/attention_ring.h.
struct Ring {
  std::int64_t blocks, tile_keys, stages;

  std::int64_t bytes() const {
    const std::int64_t line_bytes = 128 * blocks;
    const std::int64_t scale_bytes = 3 * 4 * tile_keys + 16;
    const std::int64_t mbarrier_bytes = 2 * 8;
    const std::int64_t alignment = 1024;
    return block_rows * line_bytes + 2 * stages * (tile_keys * line_bytes + scale_bytes + mbarrier_bytes) + alignment;
  }
};

std::int64_t local_memory(const DeviceCaps& device) { return std::max(device.bulk_local_memory, device.local_memory); }

/// Wide heads leave registers for fewer scores.
Ring ring_for(const Attention& attention, const DeviceCaps& device) {
  const std::int64_t blocks = ceil_div(attention.head_dim, 64);
  Ring ring{blocks, blocks <= 2 ? 128 : 64, 4};
  if (ring.bytes() > local_memory(device)) ring.stages = 2;
  return ring;
}

Verdict accepts(const Attention& attention, const DeviceCaps& device) {
  if (const std::string reason = mma_refusal(attention, device); !reason.empty()) return refuse("{}", reason);
  if (!device.wgmma) return refuse("the device has no wgmma (compute capability 9.0, rebuilt for sm_90a)");
  if (splits_keys(attention)) return refuse("no sequence has more than one query");
  if (32 * (consumer_warps + producer_warps) > device.max_group_size) return refuse("its work-groups are too large");
  const std::int64_t bytes = ring_for(attention, device).bytes();
  if (bytes > local_memory(device)) return refuse("it needs {} bytes of local memory", bytes);
  return accept(Priority::specialised);
}

Plan plan(const Attention& attention, const DeviceCaps& device, const Knobs& /*knobs*/) {
  const Ring ring = ring_for(attention, device);
  // The work-groups of a KV head that run at once. Only so many ever share keys, and each warp of those has a counter.
  const std::int64_t slots = std::min(device.compute_units, max_counters / consumer_warps) / attention.kv_heads;
  Attention shared = attention;
  shared.geometry.slots = static_cast<std::int32_t>(slots);
  Launch launch = attention_launch("attention_wgmma", shared, device, Tier::ptx,
                                   32 * (consumer_warps + (device.ptx_emulated ? 0 : producer_warps)));
  launch.needs_sm_90a = !device.ptx_emulated;
  launch.defines.integer("WORKERS", 32 * consumer_warps).integer("WGMMA_N", ring.tile_keys);
  launch.defines.integer("TRANSPOSED_N", ring.blocks % 2 == 0 ? 128 : 64).integer("STAGES", ring.stages);

  Plan plan;
  const std::int64_t partial_bytes = 32 * consumer_warps * (2 * attention.head_dim + 16);
  if (slots > 1) launch.args[partials_arg] = plan.add_scratch(slots * attention.kv_heads * partial_bytes);
  add_rows(plan, launch, shared, device, block_rows, can_split_keys(attention));
  std::int64_t& blocks = std::get<Launch>(plan.items.back()).groups[0];
  blocks = std::max(blocks, slots);
  if (can_split_keys(attention)) add_mma_splits(plan, attention, device);
  return plan;
}

}  // namespace

extern const Kernel<Attention> attention_wgmma{"attention_wgmma", accepts, plan, nullptr, 1e-3};

}  // namespace nibble::selector
