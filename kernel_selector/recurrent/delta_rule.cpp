#include <algorithm>
#include <numeric>
#include <optional>

#include "kernel_selector/recurrent/recurrent.hpp"

namespace nibble::selector {
namespace {

/// As in step_runs.h.
enum Kinds : std::uint8_t { short_runs = 1, long_runs = 2, all_runs = 3 };

/// A launch has a lane of work-groups for each run up to this many, and then several runs take turns in one.
constexpr std::int64_t most_lanes = 4096;

/// On a CPU each vector of columns multiplies the chunk's keys with each other, which takes the square of this.
std::int64_t tokens_a_chunk(const DeviceCaps& device) { return device.gpu ? 8 : 4; }

Launch delta_launch(std::string_view source, const DeltaRule& rule, const DeviceCaps& device, Tier tier,
                    std::int64_t group_size, Kinds kinds) {
  Launch launch(source, device, tier, group_size);
  launch.defines.integer("HEADS", rule.heads).integer("KEY_DIM", rule.key_dim).integer("VALUE_DIM", rule.value_dim);
  launch.defines.integer("SLOT_FLOATS", slot_floats(rule.heads * rule.key_dim * rule.value_dim));
  launch.defines.real("QUERY_SCALE", rule.query_scale).real("LENGTH_EPSILON", rule.length_epsilon);
  launch.defines.real("NORM_EPSILON", rule.norm_epsilon);
  const std::int64_t runs = (kinds != long_runs ? rule.short_runs : 0) + (kinds != short_runs ? rule.long_runs : 0);
  launch.groups[1] = std::clamp<std::int64_t>(runs, 1, most_lanes);
  for (std::size_t input = 0; input < DeltaRule::sizes_input; ++input) launch.args.push_back(Arg::input(input));
  launch.args.insert(launch.args.end(), {Arg::output(), Arg::value(rule.sources), Arg::int32(kinds)});
  return launch;
}

Launch norm_launch(const DeltaRule& rule, const DeviceCaps& device, Kinds kinds) {
  const Tier tier = device.cooperative_tier();
  const std::int64_t items = device.gpu ? std::max<std::int64_t>(device.lanes(tier), 32) : 1;
  Launch launch = delta_launch("delta_rule_norm", rule, device, tier, items, kinds);
  launch.groups = {rule.rows, rule.heads, 1};
  return launch;
}

/// How delta_rule_chunked.cl shares a head's state out.
struct Tiling {
  std::int64_t chunk, columns, vector, rows, slices;

  std::int64_t items() const { return slices * columns / vector; }
  std::int64_t local_bytes() const {
    const std::int64_t vectors = 2 * chunk * (slices * rows + 4);
    const std::int64_t dots = 2 * chunk * (chunk + 2);
    const std::int64_t recalled = 2 * chunk * slices * columns;
    const std::int64_t values_gates_results_and_squares = 4 * chunk * columns;
    return 4 * (vectors + dots + recalled + values_gates_results_and_squares);
  }
};

/// The widest that the device holds. For one token that is a whole head where it can be, which saves the norm's launch.
/// A prompt is often alone and has only its heads and columns to fill a GPU with, so its work-groups are narrow. On a
/// CPU a work-group is one work-item with one vector of columns.
std::optional<Tiling> tiling_for(const DeltaRule& rule, const DeviceCaps& device, std::int64_t chunk) {
  const bool narrow = device.gpu && chunk > 1;
  const std::int64_t vector = std::gcd(rule.value_dim, !device.gpu ? 16 : narrow ? 1 : 4);
  // Three quarters of the registers are left to the sums and the addresses.
  const std::int64_t held = narrow ? 16 : std::clamp<std::int64_t>(device.lane_registers / 4, 16, 32);
  const std::int64_t rows = std::min(round_up(rule.key_dim, 4), device.gpu ? held / vector : DeltaRule::largest_dim);
  for (std::int64_t columns = !device.gpu ? vector : narrow ? 32 : rule.value_dim; columns > 0; columns -= vector) {
    const Tiling tiling{chunk, columns, vector, rows, ceil_div(rule.key_dim, rows)};
    if (rule.value_dim % columns == 0 && tiling.items() <= std::min<std::int64_t>(device.max_group_size, 512) &&
        tiling.local_bytes() <= device.local_memory) {
      return tiling;
    }
  }
  return std::nullopt;
}

Verdict accepts_chunked(const DeltaRule& rule, const DeviceCaps& device) {
  if (tiling_for(rule, device, 1) && tiling_for(rule, device, tokens_a_chunk(device))) return accept(Priority::tuned);
  return refuse("keys of {} elements do not fit a work-group", rule.key_dim);
}

Plan plan_chunked(const DeltaRule& rule, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Plan plan;
  unsigned without_norm = 0;
  const auto add = [&](std::int64_t chunk, Kinds kinds) {
    const Tiling tiling = *tiling_for(rule, device, chunk);
    Launch& launch = plan.add(delta_launch("delta_rule_chunked", rule, device, Tier::portable, tiling.items(), kinds));
    launch.defines.integer("CHUNK", chunk).integer("COLUMNS", tiling.columns);
    launch.defines.integer("VECTOR", tiling.vector).integer("ROWS", tiling.rows);
    launch.groups[0] = rule.heads * (rule.value_dim / tiling.columns);
    if (tiling.columns < rule.value_dim) without_norm |= kinds;
  };
  // A prompt's last row is part of its run, so a step that draws one token may have no short run at all.
  const bool both = rule.short_runs > 1 && rule.long_runs > 0;
  if (both || rule.long_runs == 0) add(1, both ? short_runs : all_runs);
  if (rule.long_runs > 0) add(tokens_a_chunk(device), both ? long_runs : all_runs);
  if (without_norm != 0) plan.add(norm_launch(rule, device, static_cast<Kinds>(without_norm)));
  return plan;
}

Plan plan_reference(const DeltaRule& rule, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch = delta_launch("delta_rule_ref", rule, device, Tier::portable, plain_group_size(device), all_runs);
  launch.cover(rule.heads * rule.value_dim);
  return {{launch, norm_launch(rule, device, all_runs)}};
}

const Kernel<DeltaRule> delta_rule_chunked{"delta_rule_chunked", accepts_chunked, plan_chunked};
const Kernel<DeltaRule> delta_rule_ref{"delta_rule_ref", accept_all<Priority::reference>, plan_reference};

}  // namespace

KernelList<DeltaRule> kernels(const DeltaRule& /*params*/) {
  static const std::array list{&delta_rule_chunked, &delta_rule_ref};
  return list;
}

}  // namespace nibble::selector
