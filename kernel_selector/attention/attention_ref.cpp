#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {
namespace {

Plan plan(const Attention& attention, const DeviceCaps& device, const Knobs& /*knobs*/) {
  const std::int64_t items = device.gpu ? 32 : 1;
  Plan plan;
  add_rows(plan, attention_launch("attention_ref", attention, device, Tier::portable, items), attention, device, items,
           false);
  return plan;
}

}  // namespace

extern const Kernel<Attention> attention_ref{"attention_ref", accept_all<Priority::reference>, plan, nullptr, 1.5e-5};

}  // namespace nibble::selector
