#include <algorithm>

#include "kernel_selector/fully_connected/common.hpp"

namespace nibble::selector {
namespace {

/// Wide tiles read longer lines, but must leave enough work-groups to fill the device.
Layout osv_for_gpu(const WeightsFormat& weights, const DeviceCaps& device) {
  if (device.tier() != Tier::subgroups) return weights.n >= 256 * device.compute_units ? Layout::osv32 : Layout::osv16;
  if (device.subgroups_by_shfl) return weights.n >= 256 * device.compute_units ? Layout::osv64 : Layout::osv32;
  const std::int64_t lanes = 16 * device.compute_units;
  if (weights.n > 3 * weights.k && weights.n > 6 * lanes) return Layout::osv64;
  if (weights.k >= 3 * weights.n && weights.n <= 2 * lanes) return Layout::osv16;
  return Layout::osv32;
}

/// Four vectors across keep a core's multipliers busy.
Layout osv_for_cpu(const WeightsFormat& weights, const DeviceCaps& device) {
  if (weights.n <= 16 || device.vector_width < 8) return Layout::osv16;
  return weights.n <= 32 || device.vector_width < 16 ? Layout::osv32 : Layout::osv64;
}

FullyConnected with_layout(FullyConnected fc, Layout layout) {
  fc.weights.layout = layout;
  return fc;
}

bool can_be_served(FullyConnected fc, const Context& context) {
  for (const std::int64_t rows : {1, 2}) {
    fc.rows = rows;
    try {
      select(fc, context);
      return true;
    } catch (const Error&) {
      continue;
    }
  }
  return false;
}

}  // namespace

Layout choose_layout(const std::vector<FullyConnected>& users, const Context& context) {
  if (users.empty()) return Layout::oi;
  const WeightsFormat& weights = users.front().weights;
  const DeviceCaps& device = context.device;
  std::vector<Layout> preferred;
  if (context.tuning != nullptr) {
    const auto tuned = context.tuning->layouts.find(weights.key());
    for (const Layout layout : all_layouts) {
      if (tuned != context.tuning->layouts.end() && tuned->second == to_string(layout)) preferred.push_back(layout);
    }
  }
  if (mma_refusal(with_layout(users.front(), Layout::mma), device).empty()) {
    preferred.push_back(Layout::mma);
  } else {
    std::erase(preferred, Layout::mma);
  }
  // fc_dense_mma copies 64 outputs to one line of local memory.
  if (std::ranges::any_of(users, [](const FullyConnected& fc) { return fc.forms != Forms{}; }))
    preferred.insert(preferred.begin(), Layout::osv64);
  preferred.push_back(device.gpu ? osv_for_gpu(weights, device) : osv_for_cpu(weights, device));

  for (const Layout layout : preferred) {
    const auto served = [&](const FullyConnected& fc) { return can_be_served(with_layout(fc, layout), context); };
    if (context.forced.empty() || std::ranges::all_of(users, served)) return layout;
  }
  return preferred.front();
}

}  // namespace nibble::selector
