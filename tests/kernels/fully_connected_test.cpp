#include <set>

#include "graph/exec/upload_weights.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using selector::FullyConnected;
using selector::WeightsFormat;
using enum selector::Layout;

FullyConnected plain(const WeightsFormat& weights, std::int64_t rows) { return {weights, rows}; }

FullyConnected fused(const WeightsFormat& weights, std::int64_t rows, const char* activation, bool gated) {
  return {weights, rows, Precision::automatic, {1e-5F}, {true, &selector::operation(activation), gated, true}};
}

/// gpt-oss's gate, with a limit that these sums reach.
FullyConnected clamped(const WeightsFormat& weights, std::int64_t rows) {
  FullyConnected fc = fused(weights, rows, "Silu", true);
  fc.epilogue.clamp = {1, 1.702F, 1};
  return fc;
}

const std::map<std::string, FullyConnected> cases{
    {"mxfp4_osv32_clamped", clamped({f4e2m1, 38, 192, 0, 32, f16, {}, 0, osv32}, 1)},
    {"f8_osv64_three_rows", plain({f8e4m3, 65, 96, 0, 32, f16, {}, 0, osv64}, 3)},
    {"f8_mma", plain({f8e4m3, 33, 160, 0, 32, f16, {}, 0, mma}, 1)},
    {"u4_osv16", plain({u4, 33, 384, 0, 128, f16, u8, 0, osv16}, 1)},
    {"u4_osv32_swiglu", fused({u4, 70, 192, 0, 96, f16, {}, 8, osv32}, 1, "Silu", true)},
    {"u4_osv64_f32_tables", plain({u4, 130, 320, 0, 32, f32, f32, 0, osv64}, 1)},
    {"i4_osv16_three_rows", fused({i4, 17, 128, 0, 64, f16, {}, 8, osv16}, 3, "ReLU", false)},
    {"i4_osv32_many_rows", plain({i4, 97, 192, 0, 48, f16, u8, 0, osv32}, 27)},
    {"i4_osv64_geglu_eight_rows", fused({i4, 66, 64, 0, 16, f16, {}, 8, osv64}, 8, "GeluTanh", true)},
    {"u4_odd_k", plain({u4, 5, 63, 0, 63, f16, u8, 0, osv16}, 1)},
    {"u4_odd_groups", plain({u4, 19, 45, 0, 5, f16, u8, 0, osv32}, 2)},
    {"u4_mma_long_k", fused({u4, 100, 2624, 0, 64, f16, u8, 0, mma}, 1, "Silu", true)},
    {"i4_mma_ragged", fused({i4, 33, 130, 0, 130, f32, {}, 8, mma}, 5, "Tanh", false)},
    {"u4_mma_many_rows", fused({u4, 150, 384, 0, 128, f16, u8, 0, mma}, 70, "Silu", true)},
    {"u8_mma", plain({u8, 49, 576, 0, 576, f16, u8, 0, mma}, 1)},
    {"i8_mma_twelve_rows", plain({i8, 31, 96, 0, 32, f16, {}, 128, mma}, 12)},
    {"u8_osv64", plain({u8, 65, 144, 0, 144, f16, u8, 0, osv64}, 1)},
    {"i8_osv16_two_rows", plain({i8, 20, 130, 0, 65, f32, {}, 128, osv16}, 2)},
    {"nf4_osv32", plain({nf4, 40, 128, 0, 64, f16, {}, 0, osv32}, 1)},
    {"f16_osv32", fused({f16, 35, 80, 0, 80, {}, {}, 0, osv32}, 1, "GeluErf", false)},
    {"bf16_osv16_four_rows", plain({bf16, 18, 48, 0, 48, {}, {}, 0, osv16}, 4)},
    {"f32_osv64_many_rows", plain({f32, 3, 7, 0, 7, {}, {}, 0, osv64}, 65)},
    {"f16_osv32_wide_and_deep", fused({f16, 530, 301, 0, 301, {}, {}, 0, osv32}, 33, "GeluErf", false)},
    {"u4_oi", plain({u4, 9, 21, 0, 7, f16, u8, 0, oi}, 2)},
};

class FullyConnectedKernels : public testing::TestWithParam<std::pair<const std::string, FullyConnected>> {};

TEST_P(FullyConnectedKernels, MatchTheReference) { expect_all_kernels_right(bench::fc_problem(GetParam().second)); }

INSTANTIATE_TEST_SUITE_P(, FullyConnectedKernels, testing::ValuesIn(cases),
                         [](const auto& entry) { return entry.param.first; });

TEST(FullyConnected, ProductsByExpertMatchTheReference) {
  for (const selector::ExpertProduct& product :
       {selector::ExpertProduct{clamped({u4, 40, 128, 5, 64, f16, u8, 0, osv32}, 1), 6, 2},
        {clamped({u4, 24, 256, 3, 128, f16, u8, 0, mma}, 1), 4, 1},
        {plain({u8, 10, 32, 3, 32, f16, u8, 0, osv16}, 1), 6}}) {
    bench::Problem problem = bench::expert_problem(product);
    // A CPU builds slowly, so there the kernels that sort rows are left to their own tests.
    problem.select = [select = problem.select](const selector::Context& context) {
      selector::Selection selection = select(context);
      std::erase_if(selection.candidates, [](const selector::Candidate& candidate) {
        return candidate.verdict && candidate.plan(candidate.variants().front()).items.size() > 1;
      });
      return selection;
    };
    expect_all_kernels_right(device_views()[0]->caps().gpu ? bench::expert_problem(product) : problem);
  }
}

TEST(FullyConnected, TheCasesReachEveryKernel) {
  std::set<std::string_view> reached;
  for (const selector::DeviceCaps& device :
       {selector::with_overrides({}, R"({"onednn": true})"), described("intel-arc-a770"), described("nvidia-h200")}) {
    for (const auto& [name, fc] : cases) {
      for (const selector::Candidate& candidate : selector::select(fc, {device}).candidates) {
        if (candidate.verdict) reached.insert(candidate.kernel);
      }
    }
  }
  EXPECT_EQ(reached.size(), kernels(FullyConnected{}).size());
}

TEST(FullyConnected, ActivationsBeyondF16StayRight) {
  for (const char* name : {"u4_osv16", "i4_osv32_many_rows", "u8_mma"}) {
    for (const double magnitude : {1e30, 1e-20}) expect_all_kernels_right(bench::fc_problem(cases.at(name), magnitude));
  }
}

TEST(FullyConnected, EachInstructionSetMultipliesIntegersRightly) {
  const auto runtime = device_views()[0];
  if (runtime->caps().gpu || !runtime->caps().onednn) GTEST_SKIP() << "SKIPPED: needs a CPU, and oneDNN";
  // Groups of 16 keep a CPU with AMX on its vectors. The last has more rows than a block.
  for (const std::int64_t vector_width : {8, 16}) {
    Options options;
    options.device_caps = fmt::format(R"({{"vector_width": {}}})", vector_width);
    ocl::Stream stream(open_runtime("", options));
    for (const FullyConnected& fc :
         {plain({i4, 97, 192, 0, 48, f16, u8, 0, osv32}, 27), plain({u4, 15, 96, 0, 32, f32, {}, 200, osv16}, 17),
          plain({u4, 70, 192, 0, 64, f16, u8, 0, osv32}, 50), plain({i4, 130, 512, 0, 256, f16, {}, 8, osv64}, 277)}) {
      bench::Rig rig(stream, bench::fc_problem(fc));
      const selector::Selection selection = rig.problem().select({stream.runtime().caps(), {"fc_tiled_int16"}});
      EXPECT_LE(rig.error(selection.plan()), selection.winner().tolerance)
          << fc.weights.key() << " at " << vector_width;
    }
  }
}

TEST(FullyConnected, EverySettingOfTheKnobsIsRight) {
  const auto runtime = device_views()[0];
  ocl::Stream stream(runtime);
  for (const std::int64_t rows : {1, 40}) {
    FullyConnected fc = fused({u4, 200, 1152, 0, 128, f16, u8}, rows, "Silu", true);
    fc.weights.layout = selector::choose_layout({fc}, {runtime->caps()});
    bench::Rig rig(stream, bench::fc_problem(fc));
    const selector::Candidate winner = rig.problem().select({runtime->caps()}).winner();
    for (const selector::Knobs& knobs : winner.variants())
      EXPECT_LE(rig.error(winner.plan(knobs)), winner.tolerance) << selector::to_string(knobs);
  }
}

TEST(WeightLayouts, Int4IsStoredByteForByte) {
  const auto runtime = device_views()[0];
  ocl::Stream stream(runtime);
  constexpr std::int64_t n = 70;
  constexpr std::int64_t k = 21;
  for (const auto& [layout, v] : {std::pair{osv16, 16}, {osv32, 32}, {osv64, 64}}) {
    for (const DataType type : {u4, i4}) {
      const graph::Weights weights = bench::random_weights({type, n, k, 0, 7, f16, {}, 8, layout}, 1);
      const Tensor stored(u8, {weights.format.byte_size()});
      stream.download(graph::upload_weights({&weights}, runtime)[0].buffer, stored);

      const std::int64_t rows = (n + v - 1) / v * v;
      Integers expected(rows * (k + 1) / 2);
      const Tensor scales(f16, {3, rows}, stored.data() + weights.format.scales_at());
      for (std::int64_t o = 0; o < n; ++o) {
        for (std::int64_t i = 0; i < k; ++i) {
          expected[o / v * (v * (k + 1) / 2) + i / 2 * v + o % v] |=
              (weights.parts[0].codes.values.get_integer(o * k + i) & 15) << (i % 2 * 4);
          ASSERT_EQ(scales.get_float(i / 7 * rows + o), weights.parts[0].scales.values.get_float(o * 3 + i / 7));
        }
      }
      EXPECT_EQ(Tensor(u8, {std::ssize(expected)}, stored.data()).to_integers(), expected) << to_string(layout);
    }
  }
}

}  // namespace
}  // namespace nibble::test
