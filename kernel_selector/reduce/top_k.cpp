#include <algorithm>

#include "base/arithmetic.hpp"
#include "kernel_selector/reduce/reduce.hpp"

namespace nibble::selector {
namespace {

/// Up to here, counting every element's rank is quicker than k rounds.
constexpr std::int64_t short_line = 512;
/// Each round passes over a share of the line, so beyond this many it is sorted.
constexpr std::int64_t most_rounds = 128;

struct Buffers {
  Arg values, positions;
};

Launch stage(std::string_view source, const TopK& top, const DeviceCaps& device, std::int64_t size, const Buffers& from,
             const Buffers& to) {
  Launch launch(source, device, Tier::portable, plain_group_size(device));
  define_reduction(launch.defines, top.largest ? Reduction::argmax : Reduction::argmin, top.type, top.type,
                   top.index_type);
  launch.defines.integer("VECTOR", 1).text("PACK", opaque_type(bit_width(top.type) / 8));
  launch.cover(top.outer * size * top.inner);
  launch.args = {from.values,      from.positions,        to.values,        to.positions, Arg::int64(top.outer),
                 Arg::int64(size), Arg::int64(top.inner), Arg::int64(top.k)};
  return launch;
}

/// Room for `count` elements of each line.
Buffers add_scratch(Plan& plan, const TopK& top, std::int64_t count) {
  const std::int64_t elements = top.outer * top.inner * count;
  return {plan.add_scratch(elements * bit_width(top.type) / 8),
          plan.add_scratch(elements * bit_width(top.index_type) / 8)};
}

void add_rounds(Plan& plan, const TopK& top, const DeviceCaps& device, Buffers from, const Buffers& to) {
  const std::int64_t lines = top.outer * top.inner;
  const std::int64_t parts = std::min(device.compute_units / lines, top.size / std::max<std::int64_t>(4096, 8 * top.k));
  if (parts > 1) {
    const Buffers winners = add_scratch(plan, top, parts * top.k);
    plan.add(stage("top_k_rounds", top, device, top.size, from, winners)).groups = {lines, parts, 1};
    from = winners;
  }
  plan.add(stage("top_k_rounds", top, device, parts > 1 ? parts * top.k : top.size, from, to)).groups[0] = lines;
}

/// Each line consists of sorted runs of `sorted` elements.
void add_merges_of_runs(Plan& plan, const TopK& top, const DeviceCaps& device, Buffers from, const Buffers& to,
                        std::int64_t sorted) {
  // Long enough that a work-item's binary search does not outweigh its merging, unless the GPU would be left idle.
  const bool fills_device = top.outer * top.inner * top.size > 4096 * device.compute_units;
  const std::int64_t run = !device.gpu ? 256 : fills_device ? 16 : 2;
  std::array spares{add_scratch(plan, top, top.size), add_scratch(plan, top, top.size)};
  for (std::int64_t width = sorted; width == sorted || width < top.size; width *= 2) {
    const bool last = 2 * width >= top.size;
    Launch& launch = plan.add(stage("top_k_merge", top, device, top.size, from, last ? to : spares[0]));
    launch.defines.text("RUN", fmt::format("{}L", run));
    launch.args.insert(launch.args.end(), {Arg::int64(width), Arg::int64(last ? top.k : top.size)});
    launch.cover(top.outer * top.inner * ceil_div(top.size, 2 * width) * ceil_div(std::min(2 * width, top.k), run));
    from = spares[0];
    std::swap(spares[0], spares[1]);
  }
}

void add_merges(Plan& plan, const TopK& top, const DeviceCaps& device, const Buffers& from, const Buffers& to) {
  add_merges_of_runs(plan, top, device, from, to, 1);
}

void add_ranks(Plan& plan, const TopK& top, const DeviceCaps& device, const Buffers& from, const Buffers& to) {
  plan.add(stage("top_k_ranks", top, device, top.size, from, to));
}

/// The most keys that a work-group sorts: a power of two that leaves some local memory.
std::int64_t largest_tile(const DeviceCaps& device) {
  return std::min({std::int64_t{4096}, power_of_two_below(device.local_memory / 8 - 256),
                   16 * power_of_two_below(device.max_group_size)});
}

/// Leaves the `keep` best of each tile, in lines of `new_size`.
Launch tile_stage(const TopK& top, const DeviceCaps& device, std::int64_t items_wanted, std::int64_t tile,
                  std::int64_t keep, std::int64_t new_size, const Buffers& from, const Buffers& to) {
  const std::int64_t group =
      std::min(std::max<std::int64_t>(tile / items_wanted, 32), power_of_two_below(device.max_group_size));
  const std::int64_t items = tile / group;
  // With twice as many buckets as winners, about 1.4 times as many keys reach the bound.
  const std::int64_t buckets = std::max<std::int64_t>(power_of_two_above(2 * keep), 32);
  Launch launch("top_k_tiles", device, Tier::portable, group);
  launch.defines.type("TYPE", top.type)
      .type("INDEX_TYPE", top.index_type)
      .integer("ITEMS", items)
      .boolean("LARGEST", top.largest);
  launch.defines.flag("FLOATING", is_floating(top.type)).flag("SIGNED", is_signed_integer(top.type));
  launch.groups[0] = top.outer * top.inner * ceil_div(top.size, tile);
  launch.args = {from.values,          from.positions,       to.values,
                 to.positions,         Arg::int64(top.size), Arg::int64(top.inner),
                 Arg::int64(new_size), Arg::int32(keep),     Arg::int32(4 * buckets <= tile ? buckets : 0)};
  return launch;
}

/// Each launch cuts every tile down to its k best, until one tile is left. For a k so large that this gains little, the
/// sorted tiles are merged.
void add_tiles(Plan& plan, TopK top, const DeviceCaps& device, const Knobs& knobs, Buffers from, const Buffers& to) {
  for (;;) {
    const std::int64_t tile = std::min(std::max<std::int64_t>(power_of_two_above(top.size), 128), largest_tile(device));
    const std::int64_t keep = std::min(top.k, tile);
    const std::int64_t whole = (top.size - 1) / tile;
    const std::int64_t new_size = whole * keep + std::min(keep, top.size - whole * tile);
    const Buffers winners = whole == 0 ? to : add_scratch(plan, top, new_size);
    plan.add(tile_stage(top, device, knobs.at("items"), tile, keep, new_size, from, winners));
    if (whole == 0) return;
    top.size = new_size;
    from = winners;
    if (4 * keep >= tile) return add_merges_of_runs(plan, top, device, from, to, keep);
  }
}

using Stages = std::function<void(Plan&, const TopK&, const Buffers& from, const Buffers& to)>;

/// `add_ordering` puts the winners in the order of their positions, if that is wanted.
Plan plan_stages(const TopK& top, const Stages& add_selection, const Stages& add_ordering) {
  Plan plan;
  const Buffers outputs{Arg::output(0), Arg::output(1)};
  const Buffers by_value = top.by_position ? add_scratch(plan, top, top.k) : outputs;
  add_selection(plan, top, {Arg::input(0), Arg::none()}, by_value);
  if (!top.by_position) return plan;

  const std::size_t selecting = plan.items.size();
  TopK winners = top;
  winners.size = top.k;
  add_ordering(plan, winners, by_value, outputs);
  for (Item& item : std::span(plan.items).subspan(selecting)) std::get<Launch>(item).defines.flag("BY_POSITION", true);
  return plan;
}

template <auto add_selection>
Plan plan(const TopK& top, const DeviceCaps& device, const Knobs& /*knobs*/) {
  const auto on_device = [&](auto add) -> Stages {
    return [&device, add](Plan& plan, const TopK& part, const Buffers& from, const Buffers& to) {
      add(plan, part, device, from, to);
    };
  };
  return plan_stages(top, on_device(add_selection), on_device(top.k > short_line ? add_merges : add_ranks));
}

Plan plan_tiles(const TopK& top, const DeviceCaps& device, const Knobs& knobs) {
  const Stages add = [&](Plan& plan, const TopK& part, const Buffers& from, const Buffers& to) {
    add_tiles(plan, part, device, knobs, from, to);
  };
  return plan_stages(top, add, add);
}

/// `items` is how many elements a work-item takes. Fewer end sooner, and more leave room for other work-groups.
std::vector<Knobs> tile_variants(const TopK& top, const DeviceCaps& device) {
  const bool fills_device = top.outer * top.inner * top.size > 4 * largest_tile(device) * device.compute_units;
  return {Knobs{{"items", fills_device ? 16 : 8}}, Knobs{{"items", fills_device ? 8 : 16}}};
}

bool is_long(const TopK& top) { return top.size == dynamic || top.size > short_line; }

Verdict accepts_tiles(const TopK& top, const DeviceCaps& device) {
  if (bit_width(top.type) > 32) return refuse("its keys hold 32 bits of a value, and {} has 64", to_string(top.type));
  if (device.local_memory < 4096 || device.max_group_size < 32) return refuse("the device's work-groups are too small");
  if (element_count({top.outer, top.size, top.inner}) >= std::int64_t{1} << 31)
    return refuse("it takes fewer than 2^31 elements");
  // Counting ranks reads neighbouring columns together.
  const bool pays = is_long(top) || (top.size > 32 && top.inner == 1);
  return accept(device.gpu && pays ? Priority::specialised : Priority::reference);
}

Verdict accepts_rounds(const TopK& top, const DeviceCaps& /*device*/) {
  return accept(is_long(top) && top.k <= most_rounds ? Priority::tuned : Priority::reference);
}

Verdict accepts_merge(const TopK& top, const DeviceCaps& /*device*/) {
  return accept(is_long(top) && top.k > most_rounds ? Priority::tuned : Priority::reference);
}

const Kernel<TopK> top_k_tiles{"top_k_tiles", accepts_tiles, plan_tiles, tile_variants};
const Kernel<TopK> top_k_rounds{"top_k_rounds", accepts_rounds, plan<add_rounds>};
const Kernel<TopK> top_k_merge{"top_k_merge", accepts_merge, plan<add_merges>};
const Kernel<TopK> top_k_ranks{"top_k_ranks", accept_all<Priority::general>, plan<add_ranks>};

}  // namespace

KernelList<TopK> kernels(const TopK& /*params*/) {
  static const std::array list{&top_k_tiles, &top_k_rounds, &top_k_merge, &top_k_ranks};
  return list;
}

}  // namespace nibble::selector
