// One small case of each portable kernel: few enough operations for Oclgrind, which checks races and bounds.
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

TEST(SmallKernels, FullyConnected) {
  for (const std::int64_t rows : {1, 3}) {
    const selector::WeightsFormat weights{u4, 18, 45, 0, 15, f16, u8, 0, selector::Layout::osv16};
    expect_all_kernels_right(
        bench::fc_problem({weights, rows, Precision::f32, {1e-5F}, {true, &selector::operation("Silu"), true, true}}));
  }
}

TEST(SmallKernels, Attention) {
  selector::Attention attention{1, 2, 1, 8, 8, {}, f16, 8};
  attention.causal = attention.padding = true;
  for (const int queries : {1, 3}) {
    attention.geometry.queries = queries;
    expect_all_kernels_right(bench::attention_problem(attention, 70), 1e-3);
  }
  attention.cache_type = u8;
  expect_all_kernels_right(bench::ragged_attention_problem(attention, {{1, 33}, {3, 30}}), 1e-3);
}

TEST(SmallKernels, Rows) {
  const Tensor data = Random(1).tensor(f32, {9000});
  expect_all_kernels_right(bench::rms_norm_problem({f32, f32, 2, 100, 1e-6F, 0, selector::RmsNorm::Residual::before}));
  expect_all_kernels_right(bench::combine_problem({f32, 2, 3, 12, 4, true}, true));
  expect_all_kernels_right(bench::reduce_problem({Reduction::argmax, f32, {1, 8999}, {false, true}}, data));
  expect_all_kernels_right(bench::reduce_problem({Reduction::max, f32, {700, 3}, {true, false}}, data));
  expect_all_kernels_right(bench::top_k_problem({true, f32, i32, 1, 40, 2, 3}, data));
}

TEST(SmallKernels, Dense) {
  const selector::Window window{{5, 3, 3, 2, 1, 1, 1}, {4, 3, 2}};
  expect_all_kernels_right(bench::convolution_problem({1, 2, 3, 9, window, false, true, true}));
  expect_all_kernels_right(bench::pool_problem({f32, selector::Pool::Kind::largest, false, 2, window}));
  expect_all_kernels_right(bench::matmul_problem({f32, 5, 7, 19, {19, 1}, {1, 7}}));
  expect_all_kernels_right(bench::layer_norm_problem({2, 75, 1e-3F, true, true}));
  expect_all_kernels_right(bench::cumulative_sum_problem({i32, 2, 5, 3, true, true}));
  expect_all_kernels_right(bench::pick_problem(5, 21));
}

TEST(SmallKernels, AWholeMixtureOfExperts) {
  models::Architecture architecture{40, 16, 16, 1, 2, 1, 8, true, true, false, 3, 2};
  architecture.group = 8;
  const fs::path path = models::write_synthetic(architecture, scratch_folder());
  const GenerationOptions options{3, {}, 0.01F, 5, 0.9F, 1.1F};
  const Integers prompt{1, 2, 3};
  EXPECT_EQ(Generator(Core().compile_model(path, "", exact())).generate(prompt, options).tokens,
            Generator(Core().compile_model(path, "", unfused())).generate(prompt, options).tokens);
}

}  // namespace
}  // namespace nibble::test
