#include "tools/bench/logits_check.hpp"

#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

TEST(LogitsCheck, SettlesOnlyNearTies) {
  const std::vector<std::int32_t> chosen{0, 2};
  const auto settled = [&](std::vector<float> scores) {
    const std::vector<float> before = scores;
    const bool changed = bench::settle_near_tie(scores, chosen);
    EXPECT_EQ(changed, scores != before);
    return scores;
  };
  EXPECT_THAT(settled({0.5F, 0.1F, 0.3F, 0.1F}), ElementsAre(0.5F, 0.1F, 0.3F, 0.1F));
  EXPECT_THAT(settled({0.5F, 0.204F, 0.2F, 0.1F}), ElementsAre(0.5F, 0, 0.2F, 0.1F));
  EXPECT_THAT(settled({0.4F, 0.2F, 0.2F, 0.2F}), ElementsAre(0.4F, 0, 0.2F, 0));
  // A wrong choice stays visible, also beside a near tie.
  EXPECT_THAT(settled({0.3F, 0.204F, 0.2F, 0.22F}), ElementsAre(0.3F, 0.204F, 0.2F, 0.22F));
  EXPECT_THAT(error_of([&] { settled({0.5F, 0.5F}); }), HasSubstr("chose expert 2 of 2"));
}

TEST(LogitsCheck, SettlesLogitsByTheirSoftmax) {
  const std::vector<std::int32_t> chosen{0, 2};
  std::vector near{-1.0F, -2.98F, -3.0F, -4.0F};
  EXPECT_TRUE(bench::settle_near_tie_of_logits(near, chosen));
  EXPECT_THAT(near, ElementsAre(-1, std::numeric_limits<float>::lowest(), -3, -4));
  std::vector wrong{101.0F, 100.1F, 100.0F, 0.0F};
  EXPECT_FALSE(bench::settle_near_tie_of_logits(wrong, chosen));
  EXPECT_THAT(wrong, ElementsAre(101, 100.1F, 100, 0));
}

TEST(LogitsCheck, FollowsEveryRouterThroughAChunkedPrompt) {
  models::Architecture architecture = models::find_architecture("qwen3-moe-tiny");
  for (const auto spelling : {models::ExpertSpelling::dense, models::ExpertSpelling::gpt_oss}) {
    architecture.expert_spelling = spelling;
    const fs::path path = models::write_synthetic(architecture, scratch_folder());
    const bench::Report report = bench::LogitsCheck(Core().compile_model(path), Integers{29}, 25).compare(path, {});
    EXPECT_EQ(report.at("runs").at(0).at("router_choices"), 2 * (29 + 4));
    EXPECT_EQ(report.at("runs").at(1).at("router_choices"), 2 * (4 + 4));
    EXPECT_LE(report.at("error_against_unfused_f32"), 5e-3);
  }
}

TEST(LogitsCheck, FailsForOtherWeights) {
  const fs::path other = models::write_synthetic(models::find_architecture("qwen2-tiny"), scratch_folder(), 2);
  const bench::LogitsCheck check(Core().compile_model(tiny_model()), Integers{41}, 512);
  EXPECT_THAT(error_of([&] { check.compare(other, {}); }),
              HasSubstr("at context 41 the logits differ from those of the unfused graph"));
}

}  // namespace
}  // namespace nibble::test
