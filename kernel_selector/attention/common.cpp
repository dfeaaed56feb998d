#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {

std::string mma_refusal(const Attention& attention, const DeviceCaps& device) {
  if (!device.has_mma()) return "the device has no mma.sync (inline PTX, compute capability 8.0)";
  if (attention.cache_type.value_or(DataType::f32) == DataType::f32) return "it reads an f16 or u8 KV cache";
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
  const DataType stored = attention.cache_type.value_or(DataType::f32);
  defines.type("KV_TYPE", stored).integer("KV_BYTES", bit_width(stored) / 8).integer("PAGE_TOKENS", page_tokens);
  if (attention.cache_type) defines.integer("PAGE_GROUP", attention.page_group);
  defines.flag("CAUSAL", attention.causal).flag("PADDING", attention.padding).flag("SINKS", attention.sinks);
  if (attention.soft_cap > 0) defines.real("SOFT_CAP", attention.soft_cap);
  if (attention.rotary_dim > 0) defines.integer("ROTARY_DIM", attention.rotary_dim);
  if (attention.q_epsilon) defines.real("Q_EPSILON", *attention.q_epsilon);
  if (attention.k_epsilon) defines.real("K_EPSILON", *attention.k_epsilon);
  if (attention.v_epsilon) defines.real("V_EPSILON", *attention.v_epsilon);
  if (attention.gate_offset) defines.integer("GATE_OFFSET", *attention.gate_offset);
  if (attention.window > 0) defines.integer("WINDOW", attention.window);
  defines.flag("LOOKS_AHEAD", attention.looks_ahead);
  if (attention.mask_type) defines.type("MASK_TYPE", *attention.mask_type);
}

Launch attention_launch(std::string_view source, const Attention& attention, const DeviceCaps& device, Tier tier,
                        std::int64_t group_size) {
  Launch launch(source, device, tier, group_size);
  define_attention(launch.defines, attention);
  for (std::size_t i = 0; i <= Attention::step_input; ++i) launch.args.push_back(Arg::input(i));
  launch.args.insert(launch.args.end(), {Arg::output(), Arg::none(), Arg::counters(), Arg::value(attention.geometry)});
  launch.groups[1] = attention.kv_heads;
  return launch;
}

void add_rows(Plan& plan, Launch launch, const Attention& attention, const DeviceCaps& device, std::int64_t rows,
              bool splits_follow) {
  if (!attention.cache_type) {
    launch.groups = {ceil_div(attention.geometry.queries * head_group(attention), rows), attention.kv_heads,
                     attention.batch};
    plan.add(std::move(launch));
    return;
  }
  Attention::Geometry geometry = attention.geometry;
  geometry.first_sequence = splits_follow ? static_cast<std::int32_t>(decoding_count(attention)) : 0;
  const std::int64_t sequences =
      (is_ragged(attention) ? attention.decoding + attention.prompts : attention.batch) - geometry.first_sequence;
  const std::int64_t tokens = attention.batch * geometry.queries;
  const Tier tier = device.cooperative_tier();
  Launch append = attention_launch("kv_append", attention, device, tier, device.gpu ? 64 : 1);
  // Each sequence has a spare block: see head_of_block.
  append.cover(2 * device.lanes(tier) * (tokens + sequences));
  launch.groups[0] = tokens * head_group(attention) / rows + sequences;
  append.args.back() = launch.args.back() = Arg::value(geometry);
  plan.items.insert(plan.items.end(), {append, launch});
}

std::int64_t partial_bytes(const Attention& attention) {
  return 4 * head_group(attention) * (round_up(attention.value_dim, 4) + 4);
}

void add_splits(Plan& plan, Launch launch, const Attention& attention, std::int64_t work_groups, std::int64_t most) {
  const std::int64_t sequences = decoding_count(attention);
  // The count is a constant, so it follows a bucket of the sequences.
  const std::int64_t bucket = sequences == 1 ? 1 : sequences <= 8 ? 4 : sequences <= 32 ? 16 : 64;
  const bool has_counters = sequences * attention.kv_heads <= max_counters;
  const std::int64_t splits =
      has_counters ? std::clamp<std::int64_t>(work_groups / (attention.kv_heads * bucket), 1, most) : 1;
  launch.defines.integer("SPLITS", splits).flag("APPENDS", attention.cache_type.has_value());
  launch.groups = {splits, attention.kv_heads, sequences};
  launch.args[partials_arg] = plan.add_scratch(sequences * attention.kv_heads * splits * partial_bytes(attention));
  plan.add(std::move(launch));
}

}  // namespace nibble::selector
