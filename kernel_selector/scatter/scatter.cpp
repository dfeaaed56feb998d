#include "kernel_selector/scatter/scatter.hpp"

#include <algorithm>

namespace nibble::selector {
namespace {

constexpr std::size_t max_depth = 8;

template <class Params>
Verdict accepts(const Params& params, const DeviceCaps& /*device*/) {
  if (params.sizes.size() > max_depth)
    return refuse("{} indices an element; it takes {}", params.sizes.size(), max_depth);
  return accept(Priority::reference);
}

Arg padded(const Shape& values) {
  std::array<std::int64_t, max_depth> array{};
  std::ranges::copy(values, array.begin());
  return Arg::value(array);
}

Launch indexed_launch(Launch launch, const Indexing& indexing, Arg source) {
  launch.defines.type("TYPE", indexing.type)
      .type("INDEX_TYPE", indexing.index_type)
      .integer("DEPTH", std::ssize(indexing.sizes));
  launch.args = {Arg::input(1),
                 std::move(source),
                 Arg::output(),
                 bind_walk(launch, indexing.walk.merged(), 1),
                 padded(indexing.sizes),
                 padded(indexing.strides),
                 Arg::int64(element_count(indexing.walk.shape))};
  return launch;
}

Plan plan_scatter(const Scatter& scatter, const DeviceCaps& device, const Knobs& /*knobs*/) {
  const Copy copy{scatter.elements * bit_width(scatter.type) / 8, {Arg::input(0), Arg::output()}};
  if (element_count(scatter.walk.shape) == 0) return {{copy}};
  const bool in_order = scatter.combine != nullptr;
  Launch launch = indexed_launch({"scatter", device, Tier::portable, in_order ? 1 : plain_group_size(device)}, scatter,
                                 Arg::input(2));
  if (in_order) {
    launch.defines.text("COMBINE(a, b)",
                        is_floating(scatter.type) ? scatter.combine->float_code : scatter.combine->integer_code);
    launch.groups[0] = 1;
  }
  return {{copy, launch}};
}

Plan plan_pick(const Pick& pick, const DeviceCaps& device, const Knobs& /*knobs*/) {
  return {{indexed_launch({"pick", device, Tier::portable, plain_group_size(device)}, pick, Arg::input(0))}};
}

const Kernel<Scatter> scatter_ref{"scatter_ref", accepts, plan_scatter};
const Kernel<Pick> pick_ref{"pick_ref", accepts, plan_pick};

}  // namespace

KernelList<Scatter> kernels(const Scatter& /*params*/) {
  static const std::array list{&scatter_ref};
  return list;
}

KernelList<Pick> kernels(const Pick& /*params*/) {
  static const std::array list{&pick_ref};
  return list;
}

}  // namespace nibble::selector
