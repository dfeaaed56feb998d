// The XMX kernels run on the matrix units where there are some, and else emulated on Intel's CPU runtime.
#include "kernel_selector/xmx.hpp"

#include "graph/ocl/probe.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using selector::Attention;
using selector::FullyConnected;
using enum selector::Layout;

class XmxKernels : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override {
    runtime_ = open_runtime("", {});
    if (caps().xmx == GetParam()) return;
    if (caps().gpu || !caps().block_reads || !caps().fp16)
      GTEST_SKIP() << "SKIPPED: needs such matrix units, or Intel's CPU runtime";
    options_.device_caps = fmt::format(
        R"({{"gpu": true, "compute_units": 4, "max_group_size": 256, "local_memory": 65536, "xmx": {}, "xmx_emulated": true}})",
        GetParam());
    runtime_ = open_runtime("", options_);
  }

  const selector::DeviceCaps& caps() const { return runtime_->caps(); }

  void expect_right(const bench::Problem& problem, const std::string& kernel, const selector::Knobs& knobs = {}) {
    ocl::Stream stream(runtime_);
    const selector::Selection selection = problem.select({caps(), {kernel}});
    ASSERT_EQ(selection.winner().kernel, kernel);
    EXPECT_LE(bench::Rig(stream, problem).error(knobs.empty() ? selection.plan() : selection.winner().plan(knobs)),
              selection.winner().tolerance);
  }

  Options options_;
  std::shared_ptr<const ocl::Runtime> runtime_;
};

FullyConnected fused(const selector::WeightsFormat& weights, std::int64_t rows, bool gated) {
  return {weights, rows, Precision::automatic, {1e-5F}, {true, &selector::operation("Silu"), gated, true}};
}

TEST_P(XmxKernels, ProductsMatchTheReference) {
  for (const auto& [fc, rows, slices] : {std::tuple{fused({u4, 70, 384, 0, 128, f16, u8, 0, osv16}, 70, true), 64, 2},
                                         {{{i4, 97, 192, 0, 48, f32, {}, 8, osv32}, 27}, 16, 8},
                                         {fused({nf4, 131, 64, 0, 16, f16, {}, 0, osv64}, 9, false), 16, 1},
                                         {{{i8, 33, 80, 0, 80, f16, u8, 0, osv32}, 1}, 16, 4},
                                         {fused({f16, 290, 48, 0, 48, {}, {}, 0, osv16}, 33, false), 32, 1}}) {
    SCOPED_TRACE(fc.weights.key());
    const selector::Knobs knobs{{"octets", rows / 8}, {"slices", slices}};
    expect_right(bench::fc_problem(fc), "fc_tiled_xmx", knobs);
    if (fc.prologue.norm_epsilon) continue;
    for (const double magnitude : {1e30, 1e-20}) expect_right(bench::fc_problem(fc, magnitude), "fc_tiled_xmx", knobs);
  }
}

TEST_P(XmxKernels, GroupedProductsMatchTheReference) {
  // Each expert has two tiles of 16 rows, the second partly filled, and the table's last tiles stay empty.
  const FullyConnected each{
      {u4, 70, 192, 5, 96, f16, u8, 0, osv32}, 1, {}, {1e-5F}, {true, &selector::operation("Silu"), true}};
  expect_right(bench::expert_problem({each, 110, 2, 2}), "fc_tiled_xmx", {{"octets", 2}, {"slices", 2}});
}

TEST_P(XmxKernels, PromptAttentionMatchesTheReference) {
  Attention usual{2, 6, 2, 48, 48, {}, f16, 32};
  usual.causal = usual.padding = true;
  usual.q_epsilon = usual.k_epsilon = 1e-6F;
  usual.gate_offset = 48;
  for (const auto& [queries, past, magnitude] : {std::tuple{53, 0, 1.0}, {2, 70, 1.0}, {9, 200, 1e9}}) {
    SCOPED_TRACE(fmt::format("{} queries after {}", queries, past));
    usual.geometry.queries = queries;
    expect_right(bench::attention_problem(usual, past, magnitude), "attention_xmx");
  }
  // Its values are taken in two parts.
  Attention windowed{1, 4, 1, 32, 144, {}, u8, 32};
  windowed.causal = windowed.sinks = true;
  windowed.soft_cap = 1.5F;
  windowed.window = 19;
  windowed.page_group = 1;
  expect_right(bench::ragged_attention_problem(windowed, {{1, 50}, {45, 90}, {3, 31}, {17, 0}}), "attention_xmx");
  Attention pictures{1, 2, 1, 32, 32, {}, f16, 32};
  pictures.causal = pictures.looks_ahead = true;
  pictures.window = 19;
  expect_right(bench::ragged_attention_problem(pictures, {{45, 90}, {3, 31}, {17, 0}}), "attention_xmx");
}

TEST_P(XmxKernels, TheProbeNoticesABuiltInThatDiffers) {
  const ocl::Device::Handle& device = runtime_->device().handle();
  selector::DeviceCaps emulating = caps();
  emulating.xmx_emulated = true;
  const auto fault_with = [&](std::string_view built_in) {
    selector::Launch probe = selector::xmx_probe(emulating);
    probe.defines.text("xmx_multiply(a, b, c)", built_in);
    return ocl::xmx_fault(device, probe);
  };
  EXPECT_EQ(ocl::xmx_fault(device, selector::xmx_probe(caps())), "");
  EXPECT_THAT(fault_with("xmx_emulate(a, (b).s10234567, c)"), HasSubstr("differs from its specification in"));
  EXPECT_THAT(fault_with("undeclared(a, b, c)"), HasSubstr("does not build"));
}

INSTANTIATE_TEST_SUITE_P(, XmxKernels, testing::Values(8, 16), testing::PrintToStringParamName());

TEST(Xmx, AFailedProbeIsTheReasonThatKernelsRefuse) {
  const selector::DeviceCaps device =
      with_overrides(described("intel-arc-b580"), R"({"xmx": 0, "xmx_fault": "it differs"})");
  const FullyConnected fc{{u4, 64, 128, 0, 128, f16, u8, 0, osv32}, 512};
  EXPECT_THAT(error_of([&] { select(fc, {device, {"fc_tiled_xmx"}}); }), HasSubstr("it differs"));
  EXPECT_EQ(select(fc, {device}).winner().kernel, "fc_tiled");
}

}  // namespace
}  // namespace nibble::test
