#include "kernel_selector/catalogue.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using namespace selector;

FullyConnected on(const DeviceCaps& device, std::int64_t n, std::int64_t k, std::int64_t rows) {
  FullyConnected fc{{u4, n, k, 0, 128, f16, u8}, rows};
  fc.weights.layout = choose_layout({fc}, {device});
  return fc;
}

TEST(Selection, FollowsTheRowsAndTheDevice) {
  DeviceCaps plain_gpu;
  plain_gpu.gpu = true;
  for (const auto& [device, tier, tiled] : {std::tuple{described("nvidia-h200"), "mma", "fc_tiled_wgmma"},
                                            {described("intel-iris-xe"), "subgroups", "fc_tiled_subgroups"},
                                            {described("intel-arc-a770"), "subgroups", "fc_tiled_xmx"},
                                            {described("intel-arc-b580"), "subgroups", "fc_tiled_xmx"},
                                            {described("amd-mi300x"), "portable", "fc_tiled"},
                                            {DeviceCaps{}, "vector", "fc_tiled_vector"},
                                            {plain_gpu, "portable", "fc_tiled"}}) {
    const auto chosen = [&, &device = device](std::int64_t rows) {
      return std::string(select(on(device, 4608, 3584, rows), {device}).winner().kernel);
    };
    EXPECT_EQ(chosen(dynamic), tiled);
    EXPECT_EQ(chosen(1), std::string("fc_gemv_") + tier);
    EXPECT_EQ(chosen(8), std::string("fc_few_rows_") + tier);
    EXPECT_EQ(chosen(512), tiled);
  }
}

TEST(Selection, IntelGpusGetTheOsvLayouts) {
  for (const char* name : {"intel-iris-xe", "intel-arc-a770"}) {
    const DeviceCaps device = described(name);
    EXPECT_EQ(on(device, 152064, 3584, 1).weights.layout, Layout::osv64);
    EXPECT_EQ(on(device, 4608, 3584, 1).weights.layout, Layout::osv32);
    EXPECT_EQ(on(device, 2048, 8192, 1).weights.layout, Layout::osv16);
  }
}

TEST(Selection, F32PrecisionNeverNarrows) {
  const DeviceCaps device = described("nvidia-h200");
  FullyConnected fc{{u4, 64, 128, 0, 128, f16, u8}, 1, Precision::f32};
  fc.weights.layout = choose_layout({fc}, {device});
  EXPECT_EQ(select(fc, {device}).winner().kernel, "fc_gemv_portable");
}

TEST(Selection, EveryLoserHasAReason) {
  const DeviceCaps device = described("nvidia-h200");
  const Selection selection = select(on(device, 64, 128, 5), {device});
  EXPECT_EQ(selection.winner().rejected, "");
  for (const Candidate& loser : std::span(selection.candidates).subspan(1))
    EXPECT_NE(loser.rejected, "") << loser.kernel;
  EXPECT_THAT(error_of([&] {
                select(on(device, 64, 128, 5), {device, {"fc_gemv_mma"}});
              }),
              HasSubstr("5 rows; this kernel takes one"));
}

TEST(Selection, AForcedKernelGetsALayoutThatItReads) {
  const DeviceCaps device = described("nvidia-h200");
  EXPECT_TRUE(is_osv(choose_layout({on(device, 64, 128, 1)}, {device, {"fc_gemv_portable"}})));
}

TEST(Selection, EveryGemvShapeHasKnobsThatFit) {
  const DeviceCaps device = described("nvidia-h200");
  Random random(1);
  for (int round = 0; round < 300; ++round) {
    FullyConnected fc = on(device, random.integer(1, 200000), 128 * random.integer(1, 300), random.integer(1, 24));
    fc.weights.layout = all_layouts.at(random.integer(1, 4));
    const Launch launch = select(fc, {device}).plan().launches().at(0);
    EXPECT_LE(launch.group_size, device.max_group_size);
    EXPECT_GT(launch.groups[0], 0);
  }
}

TEST(Selection, KernelNamesAreUnique) {
  std::vector<std::string> names = kernel_names();
  std::ranges::sort(names);
  EXPECT_EQ(std::ranges::adjacent_find(names), names.end());
}

TEST(Tuning, StoredResultsWinUnlessTheyNoLongerApply) {
  const DeviceCaps device = described("intel-iris-xe");
  const FullyConnected fc = on(device, 4608, 3584, 1);
  const std::string stored =
      R"({"format": 1, "layouts": {"u4 4608x3584 group=128 scales=f16 zeros=u8": "os_iyx_osv16"}, "kernels": {
      "fully_connected u4 4608x3584 group=128 scales=f16 zeros=u8 os_is_yx_osv32_isv2 rows=1": {"name": "fc_gemv_portable", "knobs": {"items": 128, "span": 8}}}})";
  Tuning tuning = parse_tuning(to_json(parse_tuning(stored)));
  const Context context{device, {}, &tuning};
  EXPECT_EQ(choose_layout({fc}, context), Layout::osv16);
  EXPECT_EQ(select(fc, context).winner().kernel, "fc_gemv_portable");
  EXPECT_EQ(selector::to_string(select(fc, context).knobs()), "items=128 span=8");

  tuning.kernels.begin()->second.knobs["items"] = 3;
  EXPECT_NE(select(fc, context).knobs().at("items"), 3);
  tuning.kernels.begin()->second.name = "fc_that_is_gone";
  EXPECT_EQ(select(fc, context).winner().kernel, "fc_gemv_subgroups");
}

TEST(DeviceDescription, NamesWhatIsWrong) {
  EXPECT_THAT(error_of([] { with_overrides({}, R"({"subgroups": 16})"); }), HasSubstr("unknown key 'subgroups'"));
  EXPECT_THAT(error_of([] { with_overrides({}, R"({"compute_units": 0})"); }), HasSubstr("compute_units"));
  EXPECT_THAT(error_of([] { with_overrides({}, "{"); }), HasSubstr("not valid"));
}

}  // namespace
}  // namespace nibble::test
