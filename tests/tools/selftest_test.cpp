#include <nlohmann/json.hpp>
#include <set>

#include "kernel_selector/catalogue.hpp"
#include "tests/support/support.hpp"
#include "tools/selftest/checks.hpp"

namespace nibble::test {
namespace {

using Json = nlohmann::json;

TEST(Selftest, ItsChecksReachEveryKernel) {
  std::set<std::string> reached;
  for (const selector::DeviceCaps& device :
       {selector::with_overrides({}, R"({"onednn": true})"), described("intel-arc-b580"), described("nvidia-h200")}) {
    for (const bench::Check& check : bench::selftest_checks(device)) {
      for (const selector::Candidate& candidate : check.make().select({device}).candidates) {
        if (candidate.verdict) reached.emplace(candidate.kernel);
      }
    }
  }
  EXPECT_THAT(reached, testing::ElementsAreArray(selector::kernel_names()));
}

TEST(Selftest, ReportsChecksRefusalsAndTimings) {
  const std::string few_rows(
      select(selector::FullyConnected{{u4, 64, 128, 0, 128, f16, u8, 0, selector::Layout::osv32}, 8},
             {device_views()[0]->caps()})
          .winner()
          .kernel);
  const Outcome outcome = nibble("selftest --json --filter xmx --filter softmax --filter " + few_rows);
  ASSERT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  const Json report = Json::parse(outcome.out);
  EXPECT_EQ(report.at("summary").at("passed"), true);
  EXPECT_EQ(report.at("device").at("driver"), device_views()[0]->caps().driver);
  EXPECT_GE(report.at("checks").size(), 3);
  for (const Json& check : report.at("checks")) EXPECT_LE(check.at("error"), check.at("allowed"));
  EXPECT_GT(report.at("timings").at(0).at("share_of_ceiling"), 0);
  if (report.at("device").at("xmx") == 0) {
    EXPECT_THAT(report.at("refused").at(0).at("reason"), HasSubstr("XMX"));
  }
}

TEST(Selftest, GoesOnAfterAKernelThatFails) {
  const Outcome outcome = nibble(
      R"(selftest --json --filter layer_norm --device-caps '{"gpu": true, "ptx": 0, "max_group_size": 64, "subgroup_size": 2,
      "required_subgroup_size": false, "block_reads": false, "subgroups_by_shfl": false}')");
  EXPECT_EQ(outcome.status, 1);
  const Json checks = Json::parse(outcome.out).at("checks");
  EXPECT_EQ(checks.front().at("result"), "failed");
  EXPECT_THAT(checks.front().at("message"), HasSubstr("the kernel layer_norm"));
  EXPECT_EQ(checks.back().at("result"), "ok");
}

TEST(Selftest, EndsInTimeWithAReport) {
  const Outcome outcome = nibble("selftest --time-limit 1");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("driver: "), HasSubstr("passed: false")));
  EXPECT_THAT(nibble("selftest --filter nothing").err, HasSubstr("no kernel's name matches"));
}

}  // namespace
}  // namespace nibble::test
