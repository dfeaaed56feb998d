#include "kernel_selector/fully_connected/common.hpp"

namespace nibble::selector {

KernelList<FullyConnected> kernels(const FullyConnected& /*params*/) {
  static const std::array list{
      NIBBLE_KERNEL(FullyConnected, fc_gemv_mma),
      NIBBLE_KERNEL(FullyConnected, fc_gemv_vector),
      NIBBLE_KERNEL(FullyConnected, fc_gemv_subgroups),
      NIBBLE_KERNEL(FullyConnected, fc_gemv_portable),
      NIBBLE_KERNEL(FullyConnected, fc_few_rows_mma),
      NIBBLE_KERNEL(FullyConnected, fc_few_rows_vector),
      NIBBLE_KERNEL(FullyConnected, fc_few_rows_subgroups),
      NIBBLE_KERNEL(FullyConnected, fc_few_rows_portable),
      NIBBLE_KERNEL(FullyConnected, fc_tiled_xmx),
      NIBBLE_KERNEL(FullyConnected, fc_tiled_int16),
      NIBBLE_KERNEL(FullyConnected, fc_onednn),
      NIBBLE_KERNEL(FullyConnected, fc_tiled_wgmma),
      NIBBLE_KERNEL(FullyConnected, fc_tiled_mma),
      NIBBLE_KERNEL(FullyConnected, fc_dense_mma),
      NIBBLE_KERNEL(FullyConnected, fc_tiled_vector),
      NIBBLE_KERNEL(FullyConnected, fc_tiled_subgroups),
      NIBBLE_KERNEL(FullyConnected, fc_tiled),
      NIBBLE_KERNEL(FullyConnected, fc_ref),
  };
  return list;
}

std::string tuning_key(const FullyConnected& fc) {
  const std::int64_t rows = fc.rows;
  const std::string bucket = rows == dynamic || rows > few_rows ? "many" : std::to_string(power_of_two_above(rows));
  return fmt::format("fully_connected {} {} rows={}{}{}{}", fc.weights.key(), to_string(fc.weights.layout), bucket,
                     fc.prologue.norm_epsilon ? " norm" : "", fc.epilogue.gated ? " gated" : "",
                     fc.precision == Precision::f32 ? " f32" : "");
}

}  // namespace nibble::selector
