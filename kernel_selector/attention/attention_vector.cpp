#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {
namespace {

Verdict accepts(const Attention& attention, const DeviceCaps& device) {
  if (device.gpu) return refuse("it is written for a CPU's vector registers");
  if (splits_keys(attention)) return refuse("one query would leave its vectors empty");
  if (attention.head_dim % 4 != 0 || attention.value_dim % 4 != 0 ||
      std::max(attention.head_dim, attention.value_dim) > 512)
    return refuse("heads of {} and {} elements; it takes multiples of 4 up to 512", attention.head_dim,
                  attention.value_dim);
  return accept(Priority::tuned);
}

Plan plan(const Attention& attention, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch = attention_launch("attention_vector", attention, device, Tier::portable, 1);
  const std::int64_t vector = std::gcd(std::gcd(attention.head_dim, attention.value_dim), 16);
  // AVX-512 has the registers for four times the sums, which then need fewer loads.
  const bool roomy = vector >= 8 && device.vector_width >= 16;
  const std::int64_t rows = roomy ? 32 : 16;
  launch.defines.integer("VECTOR", vector).integer("ROWS", rows).integer("TOGETHER", roomy ? 8 : 4);
  const bool splits = can_split_tiled(attention, device);
  Plan plan;
  add_rows(plan, launch, attention, device, rows, splits);
  if (splits) add_tiled_splits(plan, attention, device);
  return plan;
}

}  // namespace

extern const Kernel<Attention> attention_vector{"attention_vector", accepts, plan, nullptr, 1.5e-5};

}  // namespace nibble::selector
