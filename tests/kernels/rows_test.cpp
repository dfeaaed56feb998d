#include "tests/support/support.hpp"
#include "tools/selftest/small_problems.hpp"

namespace nibble::test {
namespace {

using selector::RmsNorm;

/// What rounding the result to that type costs, where that is more than a kernel's tolerance.
std::optional<double> rounding_error(DataType type) {
  if (type == f32) return std::nullopt;
  return type == f16 ? 4e-4 : 3e-3;
}

TEST(RmsNormKernels, MatchTheReference) {
  using enum RmsNorm::Residual;
  for (const RmsNorm& norm :
       {RmsNorm{f16, f16, 3, 1024, 1e-6F, 0, before}, RmsNorm{bf16, f32, 19, 111, 1e-5F, 1, before},
        RmsNorm{f32, f32, 2, 500, 1e-6F, 0, after}, RmsNorm{f32, bf16, 1, 32769, 1e-6F},
        RmsNorm{f32, f32, 3, 1036, 1e-6F, 0, after, 0, 0, -0.7F, {{0.5F, 2}}}}) {
    expect_all_kernels_right(bench::rms_norm_problem(norm), rounding_error(norm.type));
  }
}

TEST(RoutingKernels, MatchTheReference) {
  // Qwen3-Next's shape, more experts than a sub-group holds and more chosen than it has lanes, and all chosen.
  for (const selector::ExpertRouting& routing :
       {selector::ExpertRouting{3, 512, 10, true}, {2, 2047, 70, false}, {5, 3, 3, true, true}})
    expect_all_kernels_right(bench::routing_problem(routing));
}

TEST(CombineKernels, MatchTheReference) {
  for (const selector::ExpertCombine& combine : {selector::ExpertCombine{bf16, 5, 8, 1032, 11, true},
                                                 {f16, 3, 3, 77, 0, true},
                                                 {f32, 2, 18, 13, 0, false, true, true}}) {
    expect_all_kernels_right(bench::combine_problem(combine, combine.has_experts), rounding_error(combine.type));
  }
}

void expect_reduces(Reduction reduction, const Tensor& data, const Shape& shape, const std::vector<bool>& reduced) {
  SCOPED_TRACE(fmt::format("reduction {} of {}", static_cast<int>(reduction), to_string(shape)));
  const DataType type = data.get_element_type();
  expect_all_kernels_right(bench::reduce_problem({reduction, type, shape, reduced}, data),
                           is_floating(type) ? rounding_error(type) : 0);
}

TEST(ReduceKernels, SumOverAnyAxes) {
  const Tensor data = Random(1).tensor(f32, {300001}, -1, 2);
  for (const Shape& shape : {Shape{1, 300001}, {37, 1001}, {300, 3}, {2, 1}, {3, 0}})
    expect_reduces(Reduction::sum, data, shape, {false, true});
  expect_reduces(Reduction::sum, data, {2, 4001, 36}, {false, true, false});
  expect_reduces(Reduction::sum, data, {5, 36, 70}, {true, false, true});
}

TEST(ReduceKernels, OtherOperationsAndTypes) {
  expect_reduces(Reduction::mean, Random(2).tensor(f16, {70000}, 0, 2), {2, 35000}, {false, true});
  expect_reduces(Reduction::product, Random(3).tensor(f32, {400}, 0.9, 1.1), {57, 7}, {true, false});
  expect_reduces(Reduction::min, Random(4).tensor(i8, {9000}, -100, 100), {3, 2999}, {false, true});
  expect_reduces(Reduction::max, Random(5).tensor(bf16, {9000}, -9, -1), {301, 24}, {true, false});
}

TEST(ReduceKernels, PositionsTakeTheFirstTieOrNan) {
  Tensor data = floats({200003}, Random(6).tensor(i32, {200003}, -20, 20).to_floats());
  for (const bool with_nan : {false, true}) {
    for (std::size_t i = 777; with_nan && i < data.get_size(); i += 5003) data.set_float(i, NAN);
    for (const Shape& shape : {Shape{1, 200003}, {41, 1003}})
      expect_reduces(Reduction::argmax, data, shape, {false, true});
    expect_reduces(Reduction::argmin, data, {5001, 12}, {true, false});
  }
  expect_reduces(Reduction::argmax, filled({70}, -INFINITY), {2, 35}, {false, true});
}

TEST(TopKKernels, MatchAStableSort) {
  Tensor data = floats({20000}, Random(7).tensor(i32, {20000}, -50, 50).to_floats());
  data.set_float(123, NAN);
  data.set_float(5, -INFINITY);
  for (const selector::TopK& top : {selector::TopK{true, f32, i64, 1, 20000, 1, 9},
                                    {true, f32, i64, 3, 33, 2, 33},
                                    {false, f32, i32, 2, 700, 3, 5, true}}) {
    expect_all_kernels_right(bench::top_k_problem(top, data), 0);
  }
}

}  // namespace
}  // namespace nibble::test
