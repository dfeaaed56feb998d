#include "kernel_selector/pool/pool.hpp"

#include "base/arithmetic.hpp"
#include "kernel_selector/eltwise/operations.hpp"
#include "nibble/shape.hpp"

namespace nibble::selector {
namespace {

std::string lowest_value(DataType type) {
  if (is_floating(type)) return "(-INFINITY)";
  return is_signed_integer(type) ? fmt::format("(LONG_MIN >> {})", 64 - bit_width(type)) : "0";
}

Launch pool_launch(std::string_view source, const Pool& pool, const DeviceCaps& device) {
  Launch launch(source, device, Tier::portable, plain_group_size(device));
  launch.defines.type("TYPE", pool.type).text("NUMBER", number_type(pool.type)).text("LOWEST", lowest_value(pool.type));
  launch.defines.boolean("MEAN", pool.kind != Pool::Kind::largest)
      .boolean("COUNTS_PADDING", pool.kind == Pool::Kind::mean_with_padding);
  return launch;
}

Verdict accepts_unrolled(const Pool& pool, const DeviceCaps& device) {
  constexpr std::int64_t most_taps = 32;
  if (!device.gpu) return refuse("a CPU is faster with runs of outputs");
  if (pool.adaptive || pool.index_type) return refuse("it takes fixed windows, and gives no indices");
  if (volume(pool.window, &WindowAxis::size) > most_taps) return refuse("a window has more than {} taps", most_taps);
  if (element_count({pool.planes, volume(pool.window, &WindowAxis::out)}) > 1 << 30)
    return refuse("there are more than 2^30 outputs");
  return accept(Priority::general);
}

Plan plan_unrolled(const Pool& pool, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch = pool_launch("pool_unrolled", pool, device);
  launch.defines.integer("TAPS", volume(pool.window, &WindowAxis::size));
  launch.cover(pool.planes * volume(pool.window, &WindowAxis::out));
  launch.args = {Arg::input(0), Arg::output(), bind_window(launch, pool.window), Arg::int32(pool.planes)};
  return {{launch}};
}

/// A work-item takes `run` neighbouring outputs.
Plan plan_with(const Pool& pool, const DeviceCaps& device, std::int64_t run) {
  Launch launch = pool_launch("pool", pool, device);
  launch.defines.integer("RUN", run).boolean("ADAPTIVE", pool.adaptive);
  if (pool.index_type) launch.defines.type("INDEX_TYPE", *pool.index_type);
  const std::int64_t line = pool.window.back().out;
  launch.cover(pool.planes * volume(pool.window, &WindowAxis::out) / line * ceil_div(line, run));
  launch.args = {Arg::input(0),           Arg::output(0),         Arg::output(1), bind_window(launch, pool.window),
                 Arg::int64(pool.planes), Arg::int64(pool.period)};
  return {{launch}};
}

Plan plan_runs(const Pool& pool, const DeviceCaps& device, const Knobs& /*knobs*/) {
  return plan_with(pool, device, device.gpu || pool.adaptive ? 1 : 64);
}

Plan plan_reference(const Pool& pool, const DeviceCaps& device, const Knobs& /*knobs*/) {
  return plan_with(pool, device, 1);
}

const Kernel<Pool> pool_unrolled{"pool_unrolled", accepts_unrolled, plan_unrolled};
const Kernel<Pool> pool_runs{"pool_runs", accept_all<Priority::general>, plan_runs};
const Kernel<Pool> pool_ref{"pool_ref", accept_all<Priority::reference>, plan_reference};

}  // namespace

KernelList<Pool> kernels(const Pool& /*params*/) {
  static const std::array list{&pool_unrolled, &pool_runs, &pool_ref};
  return list;
}

}  // namespace nibble::selector
