#include "kernel_selector/rotation/rotation_tables.hpp"

namespace nibble::selector {
namespace {

Plan plan(const RotationTables& tables, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch("rotation_tables", device, Tier::portable, plain_group_size(device));
  const std::int64_t width = tables.copies * tables.frequencies;
  launch.defines.type("TYPE", tables.position_type);
  launch.cover(tables.rows * width);
  launch.args = {Arg::input(0),
                 Arg::input(1),
                 Arg::output(0),
                 Arg::output(1),
                 Arg::value(tables.factor),
                 Arg::int32(tables.frequencies),
                 Arg::int32(width),
                 Arg::int64(tables.rows)};
  return {{launch}};
}

const Kernel<RotationTables> rotation_tables_ref{"rotation_tables_ref", accept_all<Priority::reference>, plan};

}  // namespace

KernelList<RotationTables> kernels(const RotationTables& /*params*/) {
  static const std::array list{&rotation_tables_ref};
  return list;
}

}  // namespace nibble::selector
