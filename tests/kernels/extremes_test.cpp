// Inputs on which a term that is usually negligible decides the result.
#include "kernel_selector/softmax/softmax.hpp"
#include "tests/support/language_model.hpp"

namespace nibble::test {
namespace {

template <class Params>
bench::Problem problem_of(const Params& params, const Tensor& input, const std::vector<Tensor>& expected) {
  bench::Problem problem{[params](const selector::Context& context) { return select(params, context); }, {input}};
  for (const Tensor& output : expected) problem.outputs.emplace_back(output.get_element_type(), output.get_shape());
  problem.error = [expected](const std::vector<Tensor>& out) {
    double largest = 0;
    for (std::size_t i = 0; i < expected.size(); ++i) largest = std::max(largest, relative_error(out[i], expected[i]));
    return largest;
  };
  return problem;
}

TEST(ExtremesInKernels, AFusedNormAddsItsEpsilonToTheMeanSquare) {
  const selector::WeightsFormat weights{u4, 18, 45, 0, 15, f16, u8, 0, selector::Layout::osv16};
  expect_all_kernels_right(
      bench::fc_problem({weights, 1, Precision::f32, {1e-5F}, {true, &selector::operation("Silu"), true, true}}, 1e-3));
}

TEST(ExtremesInKernels, QueriesAndKeysHaveAnEpsilonEach) {
  selector::Attention attention{1, 2, 1, 8, 8, {}, f32, 8, 0.1F, 2.0F};
  attention.causal = true;
  attention.geometry.queries = 3;
  expect_all_kernels_right(bench::attention_problem(attention, 2));
}

TEST(ExtremesInKernels, SoftmaxFindsItsLargestScoreAnywhere) {
  constexpr std::int64_t size = 37;
  Tensor scores(f32, {size, size});
  Tensor weights(f32, {size, size});
  for (std::size_t i = 0; i < scores.get_size(); i += size + 1) scores.set_float(i, 1000), weights.set_float(i, 1);
  expect_all_kernels_right(problem_of(selector::Softmax{size, size, 1}, scores, {weights}));
}

TEST(ExtremesInKernels, ARouterTakesTheFirstOfTiedExperts) {
  expect_all_kernels_right(problem_of(selector::ExpertRouting{2, 5, 2, true},
                                      floats({2, 5}, {1, 1, 1, 1, 1, 0, 2, 2 + std::log(3), 2, 2}),
                                      {floats({2, 2}, {0.5, 0.5, 0.75, 0.25}), integers({2, 2}, {0, 1, 2, 1}, i32)}));
}

TEST(ExtremesInKernels, ARouterRanksZerosOfBothSignsAlikeAndCanTakeMaskedExperts) {
  constexpr double masked = -std::numeric_limits<double>::infinity();
  expect_all_kernels_right(problem_of(selector::ExpertRouting{2, 5, 2, true},
                                      floats({2, 5}, {-3, -0.0, -1, 0, 0, masked, masked, masked, -1e30, masked}),
                                      {floats({2, 2}, {0.5, 0.5, 1, 0}), integers({2, 2}, {1, 3, 3, 0}, i32)}));
}

TEST(ExtremesInKernels, APenaltyLowersNegativeLogitsToo) {
  Tensor logits = filled({LanguageModel::vocabulary}, -9);
  logits.set_float(0, -1), logits.set_float(1, -1.5), logits.set_float(2, -1.8);
  IrBuilder ir(scratch_folder());
  LanguageModel model(ir);
  const Port zeros =
      ir.op("Multiply", {model.project(model.layer(model.embedded), LanguageModel::vocabulary), ir.scalar(0)});
  ir.result(ir.op("Add", {zeros, ir.constant(logits)}), "logits");
  Generator generator(Core().compile_model(ir.save()));
  EXPECT_THAT(generator.generate(Integers{5}, {.max_new_tokens = 4, .repetition_penalty = 2}).tokens,
              ElementsAre(0, 1, 2, 0));
}

}  // namespace
}  // namespace nibble::test
