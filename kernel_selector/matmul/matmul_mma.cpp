#include <algorithm>

#include "kernel_selector/dense/product.hpp"
#include "kernel_selector/matmul/matmul.hpp"

namespace nibble::selector {
namespace {

Verdict accepts(const MatMul& matmul, const DeviceCaps& device) {
  constexpr std::int64_t shortest_side = 16;
  constexpr std::size_t most_batch_axes = 6;
  if (const std::string reason = narrow_refusal(device, matmul.precision); !reason.empty()) return refuse("{}", reason);
  if (matmul.type != DataType::f32) return refuse("it takes f32, not {}", nibble::to_string(matmul.type));
  for (const std::int64_t side : {matmul.rows, matmul.columns, matmul.terms}) {
    if (side > 1 << 30) return refuse("a side is longer than 2^30");
    if (side != dynamic && side < shortest_side) return refuse("a side of {} would leave its tiles empty", side);
  }
  if (matmul.batch.merged().shape.size() > most_batch_axes)
    return refuse("its batch has more than {} axes that cannot be merged", most_batch_axes);
  return accept(Priority::tuned);
}

DenseProduct product_of(const MatMul& matmul) {
  return {matmul.rows, matmul.columns, matmul.terms, element_count(matmul.batch.shape)};
}

std::vector<Knobs> variants(const MatMul& matmul, const DeviceCaps& device) {
  return product_variants(product_of(matmul), device);
}

Plan plan(const MatMul& matmul, const DeviceCaps& device, const Knobs& knobs) {
  const DenseProduct product = product_of(matmul);
  const auto starts = [&](std::size_t input) { return Walk{matmul.batch.shape, {matmul.batch.views[input]}}; };
  const WideRows rows{starts(0), {{matmul.rows}, {{0, {matmul.a.line}}}}, matmul.terms, matmul.a.term};
  Plan plan;
  const Arg left = add_narrowing(plan, rows, Arg::input(0), device);
  const RightOperand right =
      add_right_operand(plan, product, starts(1), matmul.b.line, matmul.b.term, Arg::input(1), device);
  add_product(plan, product, left, right, knobs, device);
  return plan;
}

}  // namespace

extern const Kernel<MatMul> matmul_mma{"matmul_mma", accepts, plan, variants, narrow_tolerance};

}  // namespace nibble::selector
