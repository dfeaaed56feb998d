#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {
namespace {

constexpr std::size_t partials_arg = Attention::inputs + 1;

}  // namespace

std::string mma_refusal(const Attention& attention, const DeviceCaps& device) {
  if (!device.has_mma()) return "the device has no mma.sync (inline PTX, compute capability 8.0)";
  if (attention.cache_type != DataType::f16) return "it reads an f16 KV cache";
  if (attention.head_dim == attention.value_dim && attention.head_dim % 32 == 0 && attention.head_dim <= 256) return {};
  return fmt::format("heads of {} and {} elements; it takes equal multiples of 32 up to 256", attention.head_dim,
                     attention.value_dim);
}

std::int64_t walk_local_bytes(const Attention& attention, std::int64_t warps, bool split) {
  const std::int64_t query_bytes = 2 * attention.head_dim + 68;
  return split ? head_group(attention) * (query_bytes + 4 * warps * (attention.head_dim + 6))
               : 16 * warps * query_bytes;
}

void define_attention(Defines& defines, const Attention& attention) {
  defines.integer("HEADS", attention.heads).integer("KV_HEADS", attention.kv_heads);
  defines.integer("HEAD_DIM", attention.head_dim).integer("VALUE_DIM", attention.value_dim);
  defines.type("KV_TYPE", attention.cache_type.value_or(DataType::f32))
      .flag("CACHED", attention.cache_type.has_value());
  defines.flag("CAUSAL", attention.causal).flag("PADDING", attention.padding);
  if (attention.rotary_dim > 0) defines.integer("ROTARY_DIM", attention.rotary_dim);
  if (attention.q_epsilon) defines.real("Q_EPSILON", *attention.q_epsilon);
  if (attention.k_epsilon) defines.real("K_EPSILON", *attention.k_epsilon);
  if (attention.window > 0) defines.integer("WINDOW", attention.window);
  if (attention.mask_type) defines.type("MASK_TYPE", *attention.mask_type);
}

Launch attention_launch(std::string_view source, const Attention& attention, const DeviceCaps& device, Tier tier,
                        std::int64_t group_size) {
  Launch launch(source, device, tier, group_size);
  define_attention(launch.defines, attention);
  for (std::size_t i = 0; i < Attention::inputs; ++i) launch.args.push_back(Arg::input(i));
  launch.args.insert(launch.args.end(), {Arg::output(),
                                         Arg::none(),
                                         Arg::counters(),
                                         Arg::value(attention.geometry),
                                         {Arg::Kind::past_length},
                                         {Arg::Kind::cache_capacity}});
  launch.groups = {1, attention.kv_heads, attention.batch};
  return launch;
}

Plan plan_rows(Launch launch, const Attention& attention, const DeviceCaps& device, std::int64_t rows) {
  launch.groups[0] = ceil_div(row_count(attention), rows);
  if (!attention.cache_type) return {{launch}};
  const Tier tier = device.cooperative_tier();
  Launch append = attention_launch("kv_append", attention, device, tier, device.gpu ? 64 : 1);
  append.cover(2 * device.lanes(tier) * attention.geometry.queries);
  return {{append, launch}};
}

Plan plan_splits(Launch launch, const Attention& attention, std::int64_t work_groups, std::int64_t most) {
  // The count is a constant, so it follows a bucket of the batch size.
  const std::int64_t heads = attention.kv_heads * (attention.batch == 1 ? 1 : attention.batch <= 8 ? 4 : 16);
  const bool has_counters = attention.batch * attention.kv_heads <= max_counters;
  const std::int64_t splits = has_counters ? std::clamp<std::int64_t>(work_groups / heads, 1, most) : 1;
  Plan plan;
  launch.defines.integer("SPLITS", splits).flag("APPENDS", attention.cache_type.has_value());
  launch.groups[0] = splits;
  launch.args[partials_arg] =
      plan.add_scratch(4 * attention.batch * attention.heads * splits * (round_up(attention.value_dim, 4) + 4));
  plan.launches = {launch};
  return plan;
}

}  // namespace nibble::selector
