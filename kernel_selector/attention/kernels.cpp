#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {

KernelList<Attention> kernels(const Attention& /*params*/) {
  static const std::array list{
      NIBBLE_KERNEL(Attention, attention_wgmma), NIBBLE_KERNEL(Attention, attention_mma),
      NIBBLE_KERNEL(Attention, attention_xmx),   NIBBLE_KERNEL(Attention, attention_vector),
      NIBBLE_KERNEL(Attention, attention_tiled), NIBBLE_KERNEL(Attention, attention_ref),
  };
  return list;
}

std::string tuning_key(const Attention& attention) {
  return fmt::format("attention heads={}/{} dim={} cache={} queries={}", attention.heads, attention.kv_heads,
                     attention.head_dim, attention.cache_type ? to_string(*attention.cache_type) : "none",
                     has_prompts(attention) ? "many" : "1");
}

}  // namespace nibble::selector
