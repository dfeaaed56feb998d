// What differs between the vendors' GPUs, as far as a CPU that poses as one can show it.
#include "graph/exec/fallback.hpp"
#include "graph/ocl/features.hpp"
#include "graph/ocl/ranking.hpp"
#include "kernel_selector/library.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using namespace selector;
using testing::Contains;
using testing::Field;
using testing::Not;

Options posing(const std::string& caps) {
  Options options;
  options.device_caps = fmt::format(R"({{"gpu": true, "ptx": 0, "compute_units": 4, "max_group_size": 64, {}}})", caps);
  return options;
}

void expect_right(const std::shared_ptr<const ocl::Runtime>& runtime, const bench::Problem& problem, const Plan& plan,
                  double tolerance) {
  ocl::Stream stream(runtime);
  bench::Rig rig(stream, problem);
  // The second run finds the counters as the first has left them.
  for (int run = 0; run < 2; ++run) EXPECT_LE(rig.error(plan), tolerance);
}

Attention one_query() {
  Attention attention{1, 2, 1, 8, 8, {}, f32, 8};
  attention.geometry.queries = 1;
  return attention;
}

TEST(HandoverKernels, TakeASecondLaunchWhereNoFenceIsPromised) {
  const auto runtime = open_runtime("", posing(R"("atomics_language": "", "subgroup_size": 0)"));
  const Tensor data = Random(1).tensor(f32, {9000});
  for (const auto& [problem, kernel] :
       {std::pair{bench::reduce_problem({Reduction::argmax, f32, {1, 8999}, {false, true}}, data), "reduce_split"},
        {bench::reduce_problem({Reduction::max, f32, {3000, 3}, {true, false}}, data), "reduce_split"},
        {bench::attention_problem(one_query(), 300), "attention_tiled"}}) {
    const Selection selection = problem.select({runtime->caps(), {kernel}});
    EXPECT_EQ(selection.plan().items.size(), 2) << kernel;
    expect_right(runtime, problem, selection.plan(), selection.winner().tolerance);
  }
}

TEST(Handover, IsOneLaunchWithFencesOfDeviceScope) {
  const Plan on_amd = select(one_query(), {described("amd-mi300x")}).plan();
  ASSERT_EQ(on_amd.items.size(), 1);
  EXPECT_THAT(on_amd.launches()[0].defines.str(), HasSubstr("DEVICE_ATOMICS"));
  const Plan on_nvidia = select(one_query(), {described("nvidia-h200")}).plan();
  ASSERT_EQ(on_nvidia.items.size(), 1);
  EXPECT_THAT(on_nvidia.launches()[0].defines.str(), Not(HasSubstr("HANDOVER_AXIS")));
}

TEST(Features, FollowFromWhatTheDriversAnswer) {
  const ocl::Features nvidia{"cl_khr_fp64 cl_nv_device_attribute_query", "OpenCL C 1.2 ", 0, 0x11, 0x13};
  const ocl::Features rocm{"cl_khr_subgroups cl_amd_device_attribute_query ", "OpenCL C 2.0 "};
  const ocl::Features rusticl{"cl_khr_subgroup_shuffle cl_khr_fp16", "OpenCL C 1.2 ", 32, 0x11, 0x13};
  ocl::Features arc{
      "cl_intel_subgroups cl_intel_subgroup_matrix_multiply_accumulate", "OpenCL C 1.2 ", 128, 0x77, 0x7f, {8, 16, 32}};
  EXPECT_EQ(nvidia.atomics_language(), "");
  EXPECT_EQ(rusticl.atomics_language(), "");
  EXPECT_EQ(rocm.atomics_language(), "CL2.0");
  EXPECT_EQ(arc.atomics_language(), "CL3.0");
  EXPECT_FALSE(nvidia.offers_subgroups());
  EXPECT_TRUE(rusticl.offers_subgroups());
  EXPECT_EQ(std::pair(arc.xmx(), arc.lane_registers()), std::pair(8L, 64L));
  arc.subgroup_sizes = {16, 32};
  EXPECT_EQ(std::pair(arc.xmx(), arc.lane_registers()), std::pair(16L, 128L));
  arc.extensions = "cl_intel_subgroup_matrix_multiply_accumulate_tf32";
  EXPECT_EQ(arc.xmx(), 0);
}

TEST(DefaultDevice, IsTheGpuThatCanDoTheMostArithmetic) {
  using enum ocl::Standing::Vendor;
  const std::vector<ocl::Standing> best_first{
      {described("nvidia-h200"), nvidia, 1980},   {described("intel-arc-a770"), intel, 2400},
      {described("intel-arc-b580"), intel, 2850}, {described("intel-lunar-lake"), intel, 1950},
      {described("intel-iris-xe"), intel, 1300},  {with_overrides({}, R"({"compute_units": 256})"), amd, 4000}};
  for (std::size_t i = 1; i < best_first.size(); ++i) {
    EXPECT_TRUE(ranks_before(best_first[i - 1], best_first[i])) << i;
    EXPECT_FALSE(ranks_before(best_first[i], best_first[i - 1])) << i;
  }
  EXPECT_TRUE(ranks_before({described("amd-mi300x"), amd, 2100}, best_first[1]));
}

/// PoCL and NVIDIA have no sub-group functions. Other compilers build them, but not for sub-groups of this size.
Options with_false_subgroups() {
  return posing(
      R"("subgroup_size": 2, "required_subgroup_size": false, "block_reads": false, "subgroups_by_shfl": false)");
}

TEST(FallbackKernels, DoWithoutSubgroupsOfAnotherSizeThanTheyAssume) {
  const auto runtime = open_runtime("", with_false_subgroups());
  const bench::Problem problem = bench::layer_norm_problem({2, 75, 1e-3F, true, true});
  Selection selection = problem.select({runtime->caps()});
  const std::string_view first = selection.winner().kernel;
  const Plan plan = graph::build_winner(selection, *runtime);
  EXPECT_EQ(selection.winner().kernel, first);
  EXPECT_EQ(plan.launches().at(0).tier, Tier::portable);
  const bool builds = runtime->device().caps().subgroup_size > 0;
  EXPECT_THAT(
      selection.candidates.back().rejected,
      AllOf(HasSubstr("with sub-groups"), HasSubstr(builds ? "is written for sub-groups of 2" : "does not build")));
  expect_right(runtime, problem, plan, selection.winner().tolerance);
}

TEST(Fallback, AOneDnnPrimitiveThatDoesNotBuildGivesWay) {
  const auto runtime = open_runtime("", {});
  const Convolution convolution{1, 1, 3, 9, {{5, 3, 3, 2, 1, 1, 1}, {4, 3, 2}}};
  const bench::Problem problem = bench::convolution_problem(convolution);
  const DeviceCaps device = with_overrides(runtime->caps(), R"({"onednn": true, "ptx": 0})");
  Selection selection = problem.select({device});
  ASSERT_EQ(selection.winner().kernel, "convolution_onednn");
  // oneDNN has no convolution whose output is not as large as its window makes it.
  Convolution impossible = convolution;
  impossible.window[0].out = 40;
  selection.candidates[0].plan = [&](const Knobs& /*knobs*/) { return Plan{{library_call({impossible}, {})}}; };
  const Plan plan = graph::build_winner(selection, *runtime);
  EXPECT_NE(selection.winner().kernel, "convolution_onednn");
  EXPECT_THAT(selection.candidates.back().rejected, HasSubstr("oneDNN"));
  expect_right(runtime, problem, plan, selection.winner().tolerance);
}

TEST(Fallback, AModelRunsOnTheNextKernelAndExplainSaysWhy) {
  if (const DeviceCaps real = open_runtime("", {})->caps(); real.xmx > 0 || !real.xmx_fault.empty())
    GTEST_SKIP() << "SKIPPED: the XMX kernels build here";
  const Tensor weights = Random(1).tensor(f16, {24, 32});
  const fs::path path = write_model([&](IrBuilder& ir) {
    return std::vector{product(ir, ir.parameter("x", f32, "12,32"), ir.convert(ir.constant(weights), f32))};
  });
  const Tensor x = Random(2).tensor(f32, {12, 32});
  Options options = posing(R"("xmx": 16, "subgroup_size": 16, "required_subgroup_size": true, "block_reads": true,
                              "fp16": true, "subgroups_by_shfl": false, "onednn": false)");
  InferRequest request = Core().compile_model(path, "", options).create_infer_request();
  EXPECT_LE(relative_error(infer(request, {x}), infer(path, {x}, exact())), 1e-5);
  for (const Explanation& explanation : {request.get_selection(), Core().explain(path, "", options)}) {
    EXPECT_THAT(explanation.nodes.at(0).candidates,
                Contains(AllOf(Field(&CandidateReport::kernel, "fc_tiled_xmx"),
                               Field(&CandidateReport::rejected, HasSubstr("does not build")))));
  }
  EXPECT_THAT(Core().explain(path, "", options).to_summary(), HasSubstr("fc_tiled_xmx gives way"));
  options.force_kernel = {"fc_tiled_xmx"};
  EXPECT_THAT(error_of([&] { infer(path, {x}, options); }), HasSubstr("does not build"));
}

TEST(FullyConnected, TheShapesForLargeRegisterFilesAreRight) {
  Options options;
  options.device_caps =
      R"({"gpu": true, "compute_units": 4, "max_group_size": 256, "local_memory": 49152, "lane_registers": 128,
          "subgroup_size": 0, "subgroups_by_shfl": true})";
  const auto runtime = open_runtime("", options);
  const Epilogue epilogue{true, &operation("ReLU"), true, true};
  const auto check = [&](const FullyConnected& fc, const std::string& kernel, const Knobs& knobs) {
    SCOPED_TRACE(kernel + " on " + fc.weights.key());
    const bench::Problem problem = bench::fc_problem(fc);
    const Candidate winner = problem.select({runtime->caps(), {kernel}}).winner();
    expect_right(runtime, problem, winner.plan(knobs.empty() ? winner.variants().front() : knobs), winner.tolerance);
  };
  check({{i4, 150, 90, 0, 30, f16, u8, 0, Layout::osv16}, 141, {}, {1e-5F}, epilogue}, "fc_tiled",
        {{"rows", 128}, {"outputs", 128}});
  check({{u4, 70, 1152, 0, 128, f16, u8, 0, Layout::osv16}, 1, {}, {1e-5F}, epilogue}, "fc_gemv_portable", {});
  check({{i8, 33, 130, 0, 130, f16, {}, 128, Layout::osv32}, 1}, "fc_gemv_portable", {});
  for (const double magnitude : {1e30, 1e-28}) {
    const bench::Problem problem = bench::fc_problem({{i4, 33, 384, 0, 64, f16, {}, 8, Layout::osv64}, 1}, magnitude);
    const Selection selection = problem.select({runtime->caps(), {"fc_gemv_portable"}});
    EXPECT_THAT(selection.plan().launches().at(0).defines.str(), HasSubstr("SUBNORMAL_CODES"));
    expect_right(runtime, problem, selection.plan(), selection.winner().tolerance);
  }
  check({{f16, 37, 131, 0, 131, {}, {}, 0, Layout::osv32}, 2}, "fc_few_rows_portable", {});
}

TEST(FullyConnected, SubgroupsOf32ShareOutTheLines) {
  const DeviceCaps real = open_runtime("", {})->caps();
  if (!real.block_reads && !real.subgroups_by_shfl) GTEST_SKIP() << "SKIPPED: needs sub-group block reads";
  Options options;
  options.device_caps = R"({"gpu": true, "ptx": 0, "subgroup_size": 32, "block_reads": true, "max_group_size": 256,
                            "lane_registers": 128})";
  const auto runtime = open_runtime("", options);
  for (const FullyConnected& fc : {FullyConnected{{u4, 70, 640, 0, 128, f16, u8, 0, Layout::osv16}, 1, {}, {1e-5F}},
                                   {{i4, 33, 96, 0, 32, f16, {}, 8, Layout::osv32}, 3, {}, {1e-5F}},
                                   {{u8, 65, 192, 0, 192, f16, u8, 0, Layout::osv64}, 1}}) {
    const bench::Problem problem = bench::fc_problem(fc);
    const Selection selection = problem.select({runtime->caps()});
    EXPECT_THAT(selection.winner().kernel, testing::EndsWith("_subgroups"));
    expect_right(runtime, problem, selection.plan(), selection.winner().tolerance);
  }
}

}  // namespace
}  // namespace nibble::test
