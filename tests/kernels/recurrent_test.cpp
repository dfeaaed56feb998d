#include "tests/support/support.hpp"
#include "tools/references/recurrent_problems.hpp"

namespace nibble::test {
namespace {

using bench::StepRun;

/// Runs shorter than a convolution, ones that end with a chunk and within one, and states kept after neighbouring rows.
const std::vector<StepRun> mixed{{1},  {2, false}, {27, true, {1, 8, 9, 26}}, {1, false},
                                 {16}, {1},        {4, true, {1, 2, 3}}};

TEST(RecurrentKernels, ShortConvolution) {
  expect_all_kernels_right(bench::short_convolution_problem({301, 4, 4, false, false, false, true}, mixed));
  expect_all_kernels_right(bench::short_convolution_problem({7, 3, 2, true, true, true}, mixed));
}

/// The small case below has awkward heads.
TEST(RecurrentKernels, DeltaRuleOfQwensHeads) {
  const selector::DeltaRule rule{3, 128, 128, 0.09F, 1e-6F, 1e-6F};
  for (const auto& runs : {mixed, {{1}, {1, false}, {1}}, {{300}}})
    expect_all_kernels_right(bench::delta_rule_problem(rule, runs));
}

TEST(RecurrentKernels, ATokenOfQwensHeadsTakesOneLaunchAndAPromptFillsAnH200) {
  const selector::DeviceCaps device = described("nvidia-h200");
  selector::DeltaRule rule{32, 128, 128, 1, 0, 0, 1, 1, 0};
  EXPECT_EQ(select(rule, {device}).plan().items.size(), 1);
  rule.rows = 512, rule.long_runs = 1;
  EXPECT_EQ(select(rule, {device}).plan().launches().at(0).groups[0], 128);
}

TEST(SmallKernels, Recurrent) {
  const std::vector<StepRun> runs{{1}, {10, true, {3}}, {1, false}};
  expect_all_kernels_right(bench::short_convolution_problem({7, 3, 2, true, true, true}, runs));
  expect_all_kernels_right(bench::delta_rule_problem({1, 23, 6, 0.5F, 0.3F, 0.01F}, runs));
  expect_all_kernels_right(bench::token_positions_problem(runs));
}

}  // namespace
}  // namespace nibble::test
