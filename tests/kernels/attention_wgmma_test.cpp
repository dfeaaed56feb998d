#include "src/plugin/settings.hpp"
#include "tests/support/support.hpp"
#include "tools/bench/rig.hpp"

namespace nibble::test {
namespace {

using selector::Attention;

/// attention_wgmma on the device, or on its emulation of PTX, which takes long to build each program.
class WgmmaAttentionKernels : public testing::Test {
 protected:
  void SetUp() override {
    for (const auto& view : device_views()) {
      if (view->caps().has_mma() && (view->caps().wgmma || view->caps().ptx_emulated)) caps_ = view->caps();
    }
    if (!caps_.has_mma()) GTEST_SKIP() << "SKIPPED: no wgmma, and no sub-groups to emulate it";
    if (caps_.ptx_emulated) caps_.wgmma = true, caps_.max_group_size = 512, caps_.bulk_local_memory = 200'000;
  }

  static Attention cached(std::int64_t heads, std::int64_t kv_heads, std::int64_t dim, DataType type) {
    Attention attention{1, heads, kv_heads, dim, dim, {}, type, dim};
    attention.causal = true;
    return attention;
  }

  /// With one compute unit no keys are split, and with many they are.
  void expect_right(const Attention& attention, const bench::Problem& problem) {
    for (const std::int64_t units : {1, 24}) {
      caps_.compute_units = units;
      Options options;
      options.device_caps = to_json(caps_);
      const auto runtime = open_runtime("", options);
      const selector::Selection selection = problem.select({runtime->caps()});
      ASSERT_EQ(selection.winner().kernel, "attention_wgmma");
      ocl::Stream stream(runtime);
      bench::Rig rig(stream, problem);
      const std::vector<Tensor> first = rig.run(selection.plan());
      EXPECT_LE(problem.error(first), bench::cache_rounding_error(attention).value_or(selection.winner().tolerance))
          << units << " compute units";
      for (int run = 0; run < (caps_.ptx_emulated ? 0 : 5); ++run) {
        EXPECT_EQ(std::memcmp(rig.run(selection.plan())[0].data(), first[0].data(), first[0].get_byte_size()), 0);
      }
    }
  }

  void expect_right(Attention attention, int queries, std::int64_t past, double magnitude = 1) {
    SCOPED_TRACE(fmt::format("{} queries after {}, heads of {}", queries, past, attention.head_dim));
    attention.geometry.queries = queries;
    expect_right(attention, bench::attention_problem(attention, past, magnitude));
  }

  selector::DeviceCaps caps_;
};

TEST_F(WgmmaAttentionKernels, BlocksTilesAndSplitsOfAwkwardSizes) {
  const Attention usual = cached(7, 1, 64, f16);
  expect_right(usual, 19, 0);
  expect_right(usual, 3, 700);
  expect_right(usual, 5, 124, 3e3);
  expect_right(usual, 2, 130, 1e9);
  expect_right(usual, bench::ragged_attention_problem(usual, {{1, 45}, {2, 31}, {21, 0}, {5, 64}}));
}

TEST_F(WgmmaAttentionKernels, WindowPaddingSinksSoftCapGateAndU8) {
  Attention attention = cached(4, 2, 96, u8);
  attention.window = 150;
  attention.padding = true;
  expect_right(attention, 7, 300);
  // A CPU takes minutes to build the rest.
  if (caps_.ptx_emulated) return;
  // Only so wide a window has enough tiles to split.
  attention.window = 650;
  attention.sinks = true;
  attention.soft_cap = 1.5F;
  attention.gate_offset = 96;
  expect_right(attention, 7, 800);
}

TEST_F(WgmmaAttentionKernels, PromptsThatLookAhead) {
  Attention attention = cached(7, 1, 64, f16);
  attention.looks_ahead = true;
  expect_right(attention, bench::ragged_attention_problem(attention, {{2, 31}, {21, 120}, {5, 64}}));
}

TEST_F(WgmmaAttentionKernels, EveryWidthOfHeadOnLongContexts) {
  if (caps_.ptx_emulated) GTEST_SKIP() << "SKIPPED: a CPU takes too long to build these";
  for (const std::int64_t dim : {32, 96, 128, 160, 256}) {
    Attention attention = cached(dim == 32 ? 40 : 6, 2, dim, f16);
    if (dim > 128) attention.q_epsilon = attention.k_epsilon = 1e-6F;
    if (dim == 96) attention.window = 777;
    attention.sinks = dim == 32 || dim == 160;
    if (dim == 256) attention.soft_cap = 1.5F;
    for (const auto& [queries, past] : {std::pair{333, 0}, {70, 2049}, {2, 5000}})
      expect_right(attention, queries, past);
  }
}

TEST_F(WgmmaAttentionKernels, ExplicitMasksAndLongU8) {
  if (caps_.ptx_emulated) GTEST_SKIP() << "SKIPPED: a CPU takes too long to build these";
  for (const DataType type : {f32, boolean}) {
    Attention attention = cached(4, 2, 128, type == f32 ? f16 : u8);
    attention.batch = 2;
    attention.causal = false;
    attention.mask_type = type;
    expect_right(attention, 77, 900);
  }
  expect_right(cached(8, 2, 128, u8), 130, 3000);
}

}  // namespace
}  // namespace nibble::test
