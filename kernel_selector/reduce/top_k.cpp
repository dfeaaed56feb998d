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

void add_merges(Plan& plan, const TopK& top, const DeviceCaps& device, Buffers from, const Buffers& to) {
  // Long enough that a work-item's binary search does not outweigh its merging.
  const std::int64_t run = device.gpu ? 16 : 256;
  std::array spares{add_scratch(plan, top, top.size), add_scratch(plan, top, top.size)};
  for (std::int64_t width = 1; width == 1 || width < top.size; width *= 2) {
    const bool last = 2 * width >= top.size;
    Launch& launch = plan.add(stage("top_k_merge", top, device, top.size, from, last ? to : spares[0]));
    launch.defines.text("RUN", fmt::format("{}L", run));
    launch.args.insert(launch.args.end(), {Arg::int64(width), Arg::int64(last ? top.k : top.size)});
    launch.cover(top.outer * top.inner * ceil_div(top.size, 2 * width) * ceil_div(std::min(2 * width, top.k), run));
    from = spares[0];
    std::swap(spares[0], spares[1]);
  }
}

void add_ranks(Plan& plan, const TopK& top, const DeviceCaps& device, const Buffers& from, const Buffers& to) {
  plan.add(stage("top_k_ranks", top, device, top.size, from, to));
}

template <auto add_selection>
Plan plan(const TopK& top, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Plan plan;
  const Buffers outputs{Arg::output(0), Arg::output(1)};
  const Buffers by_value = top.by_position ? add_scratch(plan, top, top.k) : outputs;
  add_selection(plan, top, device, {Arg::input(0), Arg::none()}, by_value);
  if (!top.by_position) return plan;

  const std::size_t selecting = plan.items.size();
  TopK winners = top;
  winners.size = top.k;
  top.k > short_line ? add_merges(plan, winners, device, by_value, outputs)
                     : add_ranks(plan, winners, device, by_value, outputs);
  for (Item& item : std::span(plan.items).subspan(selecting)) std::get<Launch>(item).defines.flag("BY_POSITION", true);
  return plan;
}

bool is_long(const TopK& top) { return top.size == dynamic || top.size > short_line; }

Verdict accepts_rounds(const TopK& top, const DeviceCaps& /*device*/) {
  return accept(is_long(top) && top.k <= most_rounds ? Priority::tuned : Priority::reference);
}

Verdict accepts_merge(const TopK& top, const DeviceCaps& /*device*/) {
  return accept(is_long(top) && top.k > most_rounds ? Priority::tuned : Priority::reference);
}

const Kernel<TopK> top_k_rounds{"top_k_rounds", accepts_rounds, plan<add_rounds>};
const Kernel<TopK> top_k_merge{"top_k_merge", accepts_merge, plan<add_merges>};
const Kernel<TopK> top_k_ranks{"top_k_ranks", accept_all<Priority::general>, plan<add_ranks>};

}  // namespace

KernelList<TopK> kernels(const TopK& /*params*/) {
  static const std::array list{&top_k_rounds, &top_k_merge, &top_k_ranks};
  return list;
}

}  // namespace nibble::selector
