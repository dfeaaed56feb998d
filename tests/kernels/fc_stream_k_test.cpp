#include "kernel_selector/stream_k.hpp"

#include <set>

#include "graph/ocl/sm_90a.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using selector::FullyConnected;
using selector::Knobs;
using selector::WeightsFormat;
using enum selector::Layout;

FullyConnected fused(const WeightsFormat& weights, std::int64_t rows, bool gated) {
  return {weights, rows, Precision::automatic, {1e-5F}, {true, &selector::operation("Silu"), gated, true}};
}

/// The device, or its emulation of PTX, with so few compute units that small products take several waves.
std::shared_ptr<const ocl::Runtime> tensor_cores(std::int64_t units) {
  for (const auto& view : device_views()) {
    if (!view->caps().has_mma()) continue;
    selector::DeviceCaps caps = view->caps();
    caps.compute_units = units;
    if (caps.ptx_emulated) caps.wgmma = true, caps.max_group_size = 1024;
    Options options;
    options.device_caps = to_json(caps);
    return open_runtime("", options);
  }
  return nullptr;
}

struct Case {
  std::string kernel;
  FullyConnected fc;
  /// Empty for the default.
  Knobs knobs = {};
  std::int64_t units = 5;
  double magnitude = 1;
  /// A CPU takes many seconds to build each, so it runs only these.
  bool emulate = false;
  std::int64_t routed = 0;
};

Case emulated(Case entry) {
  entry.emulate = true;
  return entry;
}

Case wgmma(const FullyConnected& fc, std::int64_t rows, std::int64_t warpgroups, std::int64_t splits,
           std::int64_t units = 5, double magnitude = 1) {
  return {"fc_tiled_wgmma", fc, {{"rows", rows}, {"warpgroups", warpgroups}, {"splits", splits}}, units, magnitude};
}

/// With a stack of weights, the product's rows are those of the output.
Case routed(Case entry, std::int64_t rows_an_input) {
  entry.routed = rows_an_input;
  return entry;
}

bench::Problem problem_of(const Case& entry) {
  if (entry.fc.weights.experts == 0) return bench::fc_problem(entry.fc, entry.magnitude);
  selector::ExpertProduct product{entry.fc, entry.fc.rows, entry.routed, std::max<std::int64_t>(entry.routed, 1)};
  product.each.rows = 1;
  return bench::expert_problem(product);
}

constexpr std::int64_t even_runs = selector::even_runs;

const std::map<std::string, Case> cases{
    {"scaled_sums_in_even_runs",
     emulated(wgmma(fused({u4, 330, 1152, 0, 128, f16, u8, 0, mma}, 13, true), 16, 2, even_runs))},
    {"two_launches_ragged",
     emulated(wgmma(fused({i4, 171, 330, 0, 330, f32, {}, 8, mma}, 107, false), 96, 1, even_runs))},
    {"u8_groups_of_48", emulated(wgmma({{u8, 70, 816, 0, 48, f16, u8, 0, mma}, 11}, 8, 1, 2, 9))},
    {"mxfp4_experts", routed(wgmma(fused({f4e2m1, 70, 320, 3, 32, f16, {}, 0, mma}, 26, true), 8, 1, 1), 2)},
    {"mxfp4_mma", {"fc_tiled_mma", {{f4e2m1, 33, 160, 0, 32, f32, {}, 0, mma}, 19}}},
    {"f8_head", wgmma({{f8e4m3, 401, 2880, 0, 32, f16, {}, 0, mma}, 29}, 32, 3, even_runs)},
    {"mxfp4_scaled_sums", wgmma({{f4e2m1, 90, 512, 0, 128, f16, {}, 0, mma}, 9}, 16, 1, 2)},
    {"mxfp4_as_in_gpt_oss",
     routed(wgmma(fused({f4e2m1, 640, 2880, 8, 32, f16, {}, 0, mma}, 600, true), 64, 2, 1, 132), 4)},
    {"one_row_of_one_block", wgmma({{u4, 1, 16, 0, 16, f16, u8, 0, mma}, 1}, 8, 3, 1)},
    {"many_segments", wgmma(fused({u4, 50, 5440, 0, 64, f32, u8, 0, mma}, 7, false), 8, 1, 16, 40)},
    {"scaled_sums_i8_per_channel", wgmma({{i8, 401, 1001, 0, 1001, f16, {}, 128, mma}, 29}, 32, 3, even_runs)},
    {"symmetric_groups_of_32", wgmma(fused({i4, 260, 1120, 0, 32, f16, {}, 8, mma}, 24, true), 32, 2, 2, 7)},
    {"rows_beyond_the_registers", wgmma(fused({u4, 66, 11008, 0, 128, f16, u8, 0, mma}, 41, false), 48, 1, 3, 7)},
    {"more_rows_than_groups", wgmma(fused({u4, 700, 896, 0, 128, f16, u8, 0, mma}, 150, true), 64, 2, even_runs)},
    {"u8_groups_of_16", wgmma(fused({u8, 250, 592, 0, 16, f32, u8, 0, mma}, 130, false), 128, 3, even_runs)},
    {"several_bands", wgmma(fused({u4, 410, 768, 0, 256, f16, u8, 0, mma}, 1300, true), 128, 3, 2, 14)},
    {"whole_device", {"fc_tiled_wgmma", fused({u4, 1030, 4096, 0, 128, f16, u8, 0, mma}, 16, true), {}, 132}},
    {"more_groups_than_run_at_once",
     wgmma(fused({u4, 2600, 2048, 0, 128, f16, u8, 0, mma}, 60, false), 64, 1, even_runs, 330)},
    {"groups_that_only_prepare", wgmma(fused({u4, 120, 512, 0, 128, f16, u8, 0, mma}, 100, true), 64, 1, 2, 132)},
    {"scaled_sums_of_huge_rows", wgmma({{u4, 90, 512, 0, 128, f16, u8, 0, mma}, 9}, 16, 1, 2, 5, 1e30)},
    {"scaled_sums_of_tiny_rows", wgmma({{u4, 90, 512, 0, 128, f16, u8, 0, mma}, 9}, 16, 1, 2, 5, 1e-20)},
    {"huge_rows", wgmma({{u4, 90, 512, 0, 128, f16, u8, 0, mma}, 70}, 96, 2, 2, 5, 1e30)},
    {"five_warpgroups", wgmma(fused({u4, 1500, 5376, 0, 128, f16, u8, 0, mma}, 14, true), 16, 5, even_runs, 7)},
    {"experts_split", emulated(routed(wgmma(fused({u4, 70, 640, 3, 128, f16, u8, 0, mma}, 26, true), 8, 1, 2), 2))},
    {"experts_of_many_tiles", routed(wgmma({{u4, 600, 768, 40, 128, f16, u8, 0, mma}, 2100}, 48, 4, 1), 1)},
    {"experts_of_one_chunk", routed(wgmma({{u4, 330, 64, 90, 64, f16, u8, 0, mma}, 1200}, 16, 2, 1, 3), 4)},
    {"experts_ragged", routed(wgmma(fused({i8, 171, 330, 7, 330, f32, {}, 128, mma}, 999, false), 128, 3, 2), 3)},
    {"experts_in_order", wgmma(fused({i4, 130, 1120, 6, 32, f16, {}, 8, mma}, 222, true), 32, 2, 3, 132)},
    {"mma_experts", emulated(routed({"fc_tiled_mma", fused({u4, 30, 768, 3, 128, f16, u8, 0, mma}, 26, true)}, 2))},
    {"mma_split", emulated({"fc_tiled_mma", fused({u4, 150, 1280, 0, 128, f16, u8, 0, mma}, 19, true)})},
    {"mma_split_osv", {"fc_tiled_mma", fused({i4, 97, 1984, 0, 64, f32, {}, 8, osv32}, 70, false)}},
};

class StreamKProducts : public testing::TestWithParam<std::pair<const std::string, Case>> {};

TEST_P(StreamKProducts, MatchTheReferenceWithTheSameBitsEachTime) {
  const Case& entry = GetParam().second;
  const auto runtime = tensor_cores(entry.units);
  if (!runtime) GTEST_SKIP() << "SKIPPED: the device has no tensor cores, and cannot emulate them";
  const selector::DeviceCaps& caps = runtime->caps();
  if (entry.kernel == "fc_tiled_wgmma" && !caps.wgmma) GTEST_SKIP() << "SKIPPED: the device has no wgmma";
  if (caps.ptx_emulated && !entry.emulate) GTEST_SKIP() << "SKIPPED: a CPU takes too long to build these";

  ocl::Stream stream(runtime);
  bench::Rig rig(stream, problem_of(entry));
  const selector::Selection selection = rig.problem().select({caps, {entry.kernel}});
  const selector::Plan plan = entry.knobs.empty() ? selection.plan() : selection.winner().plan(entry.knobs);
  const std::vector<Tensor> first = rig.run(plan);
  EXPECT_LE(rig.problem().error(first), selection.winner().tolerance);
  // Later runs also depend on the counters having gone back to 0.
  for (int run = 0; run < (caps.ptx_emulated ? 1 : 20); ++run)
    ASSERT_EQ(rig.run(plan)[0].to_floats(), first[0].to_floats());
}

INSTANTIATE_TEST_SUITE_P(FullyConnected, StreamKProducts, testing::ValuesIn(cases),
                         [](const auto& entry) { return entry.param.first; });

TEST(StreamK, SharesOnlyTheLastWave) {
  const auto numbers = [](const selector::StreamK& shares) {
    return Integers{shares.groups, shares.shared_tiles, shares.sharers, shares.longest_share(), shares.most_segments()};
  };
  EXPECT_EQ(numbers(selector::share_tiles(20, 8, 10, 4)), (Integers{10, 0, 1, 16, 1}));
  EXPECT_EQ(numbers(selector::share_tiles(23, 8, 10, 1)), (Integers{10, 0, 1, 24, 1}));
  EXPECT_EQ(numbers(selector::share_tiles(23, 8, 10, 4)), (Integers{10, 3, 9, 19, 3}));
  EXPECT_EQ(numbers(selector::share_tiles(7, 10, 10, even_runs)), (Integers{10, 7, 10, 7, 3}));
  EXPECT_EQ(numbers(selector::share_tiles(2, 3, 10, even_runs)), (Integers{6, 2, 6, 1, 3}));
  EXPECT_EQ(selector::share_tiles(100, 1 << 20, 132, even_runs).shared_tiles, 0);
}

const WeightsFormat large{u4, 4096, 14336, 0, 128, f16, u8, 0, mma};

TEST(FullyConnected, MmaStandsBehindWgmma) {
  const selector::DeviceCaps hopper = described("nvidia-h200");
  const selector::DeviceCaps masked = with_overrides(hopper, R"({"wgmma": false})");
  const auto winner = [](const selector::DeviceCaps& device, const WeightsFormat& weights, std::int64_t rows) {
    return selector::select(FullyConnected{weights, rows}, {device}).winner().kernel;
  };
  EXPECT_EQ(winner(hopper, large, 4), "fc_few_rows_mma");
  EXPECT_EQ(winner(hopper, large, 8), "fc_tiled_wgmma");
  EXPECT_EQ(winner(hopper, {u4, 896, 896, 0, 128, f16, u8, 0, mma}, 16), "fc_few_rows_mma");
  EXPECT_EQ(winner(masked, large, 8), "fc_few_rows_mma");
  EXPECT_EQ(winner(masked, large, 16), "fc_tiled_mma");
  EXPECT_EQ(winner(with_overrides(hopper, R"({"ptx": 0})"), large, 512), "fc_tiled");
}

TEST(FullyConnected, LongerPromptsNeedFewNewPrograms) {
  const selector::DeviceCaps hopper = described("nvidia-h200");
  std::set<std::string> programs;
  for (std::int64_t rows = 257; rows < 9000; rows += 61) {
    for (const selector::Launch& launch : selector::select(FullyConnected{large, rows}, {hopper}).plan().launches())
      programs.insert(launch.source + launch.defines.str());
  }
  EXPECT_LE(programs.size(), 3);
}

TEST(Sm90a, OnlyPtxForSm90IsRetargeted) {
  EXPECT_EQ(ocl::retarget_to_sm_90a("\n.target sm_90, texmode_independent\n//sm_90a one;\n// two\n"),
            "\n.target sm_90a, texmode_independent\n         one;\n// two\n");
  for (const char* other : {"", "\177ELF", "\n.target sm_89\n", "\n.target sm_90a\n", "\n.target sm_900\n"})
    EXPECT_EQ(ocl::retarget_to_sm_90a(other), std::nullopt) << other;
}

}  // namespace
}  // namespace nibble::test
