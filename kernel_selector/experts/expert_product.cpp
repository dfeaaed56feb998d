#include "kernel_selector/experts/expert_product.hpp"

namespace nibble::selector {

extern const Kernel<FullyConnected> fc_gemv_mma, fc_gemv_vector, fc_gemv_subgroups, fc_gemv_portable, fc_ref;

namespace {

/// A GEMV of the fully connected primitive, under its own name, with its grid repeated for each row along `axis`.
template <const Kernel<FullyConnected>& gemv, std::size_t axis>
const Kernel<ExpertProduct>* for_each_row() {
  static const Kernel<ExpertProduct> kernel{
      gemv.name,
      [](const ExpertProduct& product, const DeviceCaps& device) {
        // CUDA's limit on all axes but the first.
        if (axis > 0 && device.ptx > 0 && product.rows > 65535)
          return refuse("{} routed rows; a grid holds 65535", product.rows);
        return gemv.accepts(product.each, device);
      },
      [](const ExpertProduct& product, const DeviceCaps& device, const Knobs& knobs) {
        const WeightsFormat& weights = product.each.weights;
        Launch launch = gemv.plan(product.each, device, knobs).launches().at(0);
        launch.defines.integer("EXPERTS", weights.experts).integer("EXPERT_STRIDE", weights.expert_stride());
        if (product.routed > 0) launch.defines.integer("ROUTED", product.routed);
        launch.groups[axis] *= product.rows;
        launch.args.back() = Arg::int32(product.rows);
        return Plan{{launch}};
      },
      [](const ExpertProduct& product, const DeviceCaps& device) {
        return gemv.variants != nullptr ? gemv.variants(product.each, device) : std::vector<Knobs>(1);
      },
      gemv.tolerance};
  return &kernel;
}

}  // namespace

KernelList<ExpertProduct> kernels(const ExpertProduct& /*params*/) {
  static const std::array list{
      for_each_row<fc_gemv_mma, 1>(),      for_each_row<fc_gemv_vector, 0>(), for_each_row<fc_gemv_subgroups, 0>(),
      for_each_row<fc_gemv_portable, 1>(), for_each_row<fc_ref, 0>(),
  };
  return list;
}

}  // namespace nibble::selector
