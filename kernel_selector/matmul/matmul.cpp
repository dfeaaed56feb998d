#include "kernel_selector/matmul/matmul.hpp"

#include <algorithm>

#include "kernel_selector/library.hpp"
#include "kernel_selector/tile.hpp"

namespace nibble::selector {
namespace {

Verdict accept_floats(const MatMul& matmul, Priority priority) {
  if (matmul.type != DataType::f32) return refuse("it takes f32, not {}", nibble::to_string(matmul.type));
  if (std::max({matmul.rows, matmul.columns, matmul.terms}) > 1 << 30) return refuse("a side is longer than 2^30");
  if (matmul.terms == 0) return refuse("the sums have no terms");
  return accept(priority);
}

Verdict accepts_onednn(const MatMul& matmul, const DeviceCaps& device) {
  if (!device.onednn) return refuse("{}", no_library);
  if (matmul.batch.merged().shape.size() > 4) return refuse("its batch has more than 4 axes that cannot be merged");
  return accept_floats(matmul, Priority::specialised);
}

Plan plan_onednn(const MatMul& matmul, const DeviceCaps& /*device*/, const Knobs& /*knobs*/) {
  return {{library_call({matmul}, {Arg::input(0), Arg::input(1), Arg::output()})}};
}

Verdict accepts_tiled(const MatMul& matmul, const DeviceCaps& /*device*/) {
  return accept_floats(matmul, Priority::general);
}

Plan plan_tiled(const MatMul& matmul, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch("matmul_tiled", device, Tier::portable, tile_group_size(device));
  launch.defines.boolean("LEFT_ALONG_K", matmul.a.term == 1).boolean("RIGHT_ALONG_K", matmul.b.term == 1);
  launch.args = {Arg::input(0),
                 Arg::input(1),
                 Arg::output(),
                 bind_walk(launch, matmul.batch.merged(), 1),
                 Arg::value(std::array{matmul.a, matmul.b}),
                 Arg::int32(matmul.rows),
                 Arg::int32(matmul.columns),
                 Arg::int32(matmul.terms)};
  cover_tiles(launch, device, element_count(matmul.batch.shape), matmul.rows, matmul.columns);
  return {{launch}};
}

Plan plan_reference(const MatMul& matmul, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Walk walk = matmul.batch;
  walk.shape.insert(walk.shape.end(), {matmul.rows, matmul.columns});
  walk.views[0].strides.insert(walk.views[0].strides.end(), {matmul.a.line, 0});
  walk.views[1].strides.insert(walk.views[1].strides.end(), {0, matmul.b.line});
  Launch launch("matmul_ref", device, Tier::portable, plain_group_size(device));
  launch.defines.arithmetic(matmul.type);
  launch.args = {Arg::input(0),
                 Arg::input(1),
                 Arg::output(),
                 bind_walk(launch, walk.merged(), 1),
                 Arg::int64(matmul.terms),
                 Arg::int64(matmul.a.term),
                 Arg::int64(matmul.b.term)};
  return {{launch}};
}

const Kernel<MatMul> matmul_onednn{"matmul_onednn", accepts_onednn, plan_onednn};
const Kernel<MatMul> matmul_tiled{"matmul_tiled", accepts_tiled, plan_tiled};
const Kernel<MatMul> matmul_ref{"matmul_ref", accept_all<Priority::reference>, plan_reference};

}  // namespace

KernelList<MatMul> kernels(const MatMul& /*params*/) {
  static const std::array list{&matmul_onednn, NIBBLE_KERNEL(MatMul, matmul_mma), &matmul_tiled, &matmul_ref};
  return list;
}

}  // namespace nibble::selector
