#include "kernel_selector/reduce/reduce.hpp"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.hpp"
#include "kernel_selector/eltwise/operations.hpp"

namespace nibble::selector {
namespace {

/// How many work-items share an output.
enum class Strategy : std::uint8_t { reference, lane, subgroup, group, split };

/// One run of neighbouring reduced axes.
struct Pass {
  std::int64_t outer, size, inner;
};

/// The passes, innermost run first. There is always one.
std::vector<Pass> passes(const Reduce& reduce) {
  std::vector<Pass> result;
  std::int64_t inner = 1;
  bool continues = false;
  for (std::size_t axis = reduce.shape.size(); axis-- > 0;) {
    if (reduce.shape[axis] == 1) continue;
    if (reduce.reduced[axis]) {
      if (!continues) result.push_back({1, 1, inner});
      result.back().size *= reduce.shape[axis];
      result.back().outer =
          element_count({reduce.shape.begin(), reduce.shape.begin() + static_cast<std::ptrdiff_t>(axis)});
    } else {
      inner *= reduce.shape[axis];
    }
    continues = reduce.reduced[axis];
  }
  if (result.empty()) result.push_back({1, 1, inner});
  return result;
}

std::int64_t vector_size(const Pass& pass, DataType type, const DeviceCaps& device) {
  const std::int64_t widest = device.gpu ? std::min(8, 128 / bit_width(type)) : std::min(16, 512 / bit_width(type));
  return pass.inner == 1 ? widest : std::gcd(widest, pass.inner);
}

/// The work-items that keep the device's memory busy.
std::int64_t wanted_items(const DeviceCaps& device) { return device.compute_units * (device.gpu ? 1024 : 4); }

std::int64_t group_size(const DeviceCaps& device) { return device.gpu ? plain_group_size(device) : 1; }

/// The work-items that share an output, or a vector of outputs, within a work-group.
std::int64_t lanes(Strategy strategy, const Pass& pass, const DeviceCaps& device) {
  const std::int64_t items = group_size(device);
  if (strategy == Strategy::lane || items == 1) return 1;
  if (pass.inner > 1)
    return items / std::min(power_of_two_above(pass.inner), strategy == Strategy::subgroup ? items / 2 : 32);
  if (strategy != Strategy::subgroup) return items;
  return device.cooperative_tier() == Tier::portable ? 16 : device.lanes(device.cooperative_tier());
}

Strategy best_strategy(const Pass& pass, DataType type, const DeviceCaps& device) {
  const std::int64_t vector = vector_size(pass, type, device);
  const std::int64_t loads = pass.inner == 1 ? pass.size / vector : pass.size;
  const std::int64_t streams = pass.inner == 1 ? pass.outer : pass.outer * pass.inner / vector;
  const auto fills = [&](Strategy strategy) { return streams * lanes(strategy, pass, device) >= wanted_items(device); };
  if (!fills(Strategy::group) && loads >= (device.gpu ? 16 : 4096) * lanes(Strategy::group, pass, device))
    return Strategy::split;
  if (!device.gpu || loads <= 4 || (pass.inner > 1 && loads <= 64 && fills(Strategy::lane))) return Strategy::lane;
  return loads < 4 * lanes(Strategy::group, pass, device) ? Strategy::subgroup : Strategy::group;
}

template <Strategy strategy>
Verdict accepts(const Reduce& reduce, const DeviceCaps& device) {
  if (strategy == Strategy::reference) return accept(Priority::reference);
  if (!device.gpu && (strategy == Strategy::subgroup || strategy == Strategy::group)) {
    return refuse("on a CPU one work-item's vectors do the work of a group");
  }
  const bool best = is_static(reduce.shape) && best_strategy(passes(reduce).front(), reduce.type, device) == strategy;
  return accept(best ? Priority::tuned : Priority::general);
}

std::vector<Knobs> variants(const Reduce& reduce, const DeviceCaps& /*device*/) {
  std::vector<Knobs> all{{{"loads", 4}, {"waves", 4}},
                         {{"loads", 8}, {"waves", 1}},
                         {{"loads", 4}, {"waves", 1}},
                         {{"loads", 2}, {"waves", 8}}};
  // Each split of the columns leaves a whole row of partial results to combine, so fewer pay.
  if (passes(reduce).front().inner > 1) std::swap(all[0], all[1]);
  return all;
}

/// Sets up all but the reduction's constants and the buffers. Returns the bytes of partial results it needs.
std::int64_t shape_launch(Launch& launch, Strategy strategy, const Pass& pass, DataType type, const DeviceCaps& device,
                          const Knobs& knobs) {
  const std::int64_t vector = vector_size(pass, type, device);
  const std::int64_t sharing = lanes(strategy, pass, device);
  const std::int64_t loads = pass.inner == 1 ? pass.size / vector : pass.size;
  launch.cover((pass.inner == 1 ? pass.outer : pass.outer * pass.inner / vector) * sharing);
  const bool split = strategy == Strategy::split && launch.groups[0] <= max_counters;
  if (split) {
    const std::int64_t wanted =
        ceil_div(wanted_items(device) * knobs.at("waves"), launch.groups[0] * launch.group_size);
    launch.groups[1] = std::clamp<std::int64_t>(std::min(wanted, loads / (sharing * knobs.at("loads"))), 1, 4096);
    // The second launch is built for the number of parts.
    if (!can_hand_over(device, launch.tier)) launch.groups[1] = power_of_two_below(launch.groups[1]);
  }
  launch.defines.integer("LANES", sharing)
      .integer("SPLIT", split ? 1 : 0)
      .integer("LOADS", vector > 4 ? knobs.at("loads") / 2 : knobs.at("loads"));
  launch.defines.integer("VECTOR", vector).text("PACK", opaque_type(vector * bit_width(type) / 8));
  return split ? 16 * pass.outer * pass.inner * launch.groups[1] : 0;
}

template <Strategy first_strategy>
Plan plan(const Reduce& reduce, const DeviceCaps& device, const Knobs& knobs) {
  const std::vector<Pass> all = passes(reduce);
  const DataType wide = is_floating(reduce.type)       ? DataType::f32
                        : reduce.type == DataType::u64 ? reduce.type
                                                       : DataType::i64;
  const bool reference = first_strategy == Strategy::reference;
  Plan plan;
  Arg input = Arg::input(0);
  std::int64_t divisor = 1;
  for (const Pass& pass : all) {
    const bool first = &pass == &all.front();
    const bool last = &pass == &all.back();
    const DataType type = first ? reduce.type : wide;
    const Arg output = last ? Arg::output(0) : plan.add_scratch(pass.outer * pass.inner * bit_width(wide) / 8);
    divisor *= pass.size;
    if (pass.outer * pass.inner > 0) {
      const std::string_view source = reference ? "reduce_ref" : pass.inner == 1 ? "reduce_rows" : "reduce_columns";
      Launch launch(source, device, reference ? Tier::portable : device.cooperative_tier(), group_size(device));
      launch.cover(pass.outer * pass.inner);
      const Strategy strategy = first ? first_strategy : best_strategy(pass, type, device);
      const std::int64_t partial_bytes = reference ? 0 : shape_launch(launch, strategy, pass, type, device, knobs);
      define_reduction(launch.defines, reduce.reduction, type, last ? reduce.type : wide, reduce.index_type);
      launch.defines.flag("DIVIDES", last && reduce.reduction == Reduction::mean);
      launch.args = {input,
                     output,
                     Arg::output(1),
                     partial_bytes > 0 ? plan.add_scratch(partial_bytes) : Arg::none(),
                     Arg::counters(),
                     Arg::int64(pass.outer),
                     Arg::int64(pass.size),
                     Arg::int64(pass.inner),
                     Arg::int64(divisor)};
      if (partial_bytes > 0) {
        plan.add_with_handover(launch, 1, device);
      } else {
        plan.add(launch);
      }
    }
    input = output;
  }
  return plan;
}

template <Strategy strategy>
constexpr Kernel<Reduce> kernel(std::string_view name) {
  constexpr bool one_lane_sums = strategy == Strategy::lane || strategy == Strategy::reference;
  return {name, accepts<strategy>, plan<strategy>, strategy == Strategy::reference ? nullptr : variants,
          one_lane_sums ? 1e-5 : 2.5e-6};
}

const auto reduce_group = kernel<Strategy::group>("reduce_group");
const auto reduce_subgroup = kernel<Strategy::subgroup>("reduce_subgroup");
const auto reduce_lane = kernel<Strategy::lane>("reduce_lane");
const auto reduce_split = kernel<Strategy::split>("reduce_split");
const auto reduce_ref = kernel<Strategy::reference>("reduce_ref");

std::string extreme(DataType type, bool lowest) {
  if (is_floating(type)) return lowest ? "(-INFINITY)" : "INFINITY";
  if (type == DataType::boolean) return lowest ? "0" : "1";
  const int bits = bit_width(type);
  if (!is_signed_integer(type)) return lowest ? "0" : fmt::format("(ULONG_MAX >> {})", 64 - bits);
  return fmt::format("({} >> {})", lowest ? "LONG_MIN" : "LONG_MAX", 64 - bits);
}

}  // namespace

void define_reduction(Defines& defines, Reduction reduction, DataType type, DataType output_type, DataType index_type) {
  using enum Reduction;
  defines.type("TYPE", type).type("OUTPUT_TYPE", output_type);
  defines.text("NUMBER", number_type(type));
  if (reduction == argmax || reduction == argmin) defines.type("INDEX_TYPE", index_type);
  if (reduction == sum || reduction == mean || reduction == product) {
    defines.text("COMBINE(a, b)", reduction == product ? "a * b" : "a + b")
        .integer("IDENTITY", reduction == product ? 1 : 0);
  } else {
    const bool largest = reduction == max || reduction == argmax;
    defines.text("AHEAD(a, b)", largest ? "(a > b)" : "(a < b)").text("IDENTITY", extreme(type, largest));
  }
}

KernelList<Reduce> kernels(const Reduce& /*params*/) {
  static const std::array list{&reduce_group, &reduce_subgroup, &reduce_lane, &reduce_split, &reduce_ref};
  return list;
}

}  // namespace nibble::selector
