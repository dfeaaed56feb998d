#include "kernel_selector/pool/pool.hpp"

#include "base/arithmetic.hpp"
#include "kernel_selector/eltwise/operations.hpp"

namespace nibble::selector {
namespace {

std::string lowest_value(DataType type) {
  if (is_floating(type)) return "(-INFINITY)";
  return is_signed_integer(type) ? fmt::format("(LONG_MIN >> {})", 64 - bit_width(type)) : "0";
}

Plan plan(const Pool& pool, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch("pool", device, Tier::portable, plain_group_size(device));
  const std::int64_t run = device.gpu || pool.adaptive ? 1 : 64;
  launch.defines.type("TYPE", pool.type).text("NUMBER", number_type(pool.type));
  launch.defines.text("LOWEST", lowest_value(pool.type)).integer("RUN", run);
  launch.defines.boolean("MEAN", pool.kind != Pool::Kind::largest)
      .boolean("COUNTS_PADDING", pool.kind == Pool::Kind::mean_with_padding)
      .boolean("ADAPTIVE", pool.adaptive);
  if (pool.index_type) launch.defines.type("INDEX_TYPE", *pool.index_type);
  const std::int64_t line = pool.window.back().out;
  launch.cover(pool.planes * volume(pool.window, &WindowAxis::out) / line * ceil_div(line, run));
  launch.args = {Arg::input(0),           Arg::output(0),         Arg::output(1), bind_window(launch, pool.window),
                 Arg::int64(pool.planes), Arg::int64(pool.period)};
  return {{launch}};
}

const Kernel<Pool> pool_ref{"pool_ref", accept_all<Priority::reference>, plan};

}  // namespace

KernelList<Pool> kernels(const Pool& /*params*/) {
  static const std::array list{&pool_ref};
  return list;
}

}  // namespace nibble::selector
