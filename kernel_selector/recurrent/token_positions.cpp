#include "kernel_selector/recurrent/recurrent.hpp"

namespace nibble::selector {
namespace {

Plan plan(const TokenPositions& positions, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch("token_positions", device, Tier::portable, plain_group_size(device));
  launch.defines.type("TYPE", positions.type);
  launch.cover(positions.rows);
  launch.args = {Arg::input(0), Arg::output(), Arg::int32(positions.rows)};
  return {{launch}};
}

const Kernel<TokenPositions> token_positions_ref{"token_positions_ref", accept_all<Priority::reference>, plan};

}  // namespace

KernelList<TokenPositions> kernels(const TokenPositions& /*params*/) {
  static const std::array list{&token_positions_ref};
  return list;
}

}  // namespace nibble::selector
