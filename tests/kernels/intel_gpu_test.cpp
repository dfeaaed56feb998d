// No Intel GPU is needed: its offline compiler builds what the selector would run there.
#include "graph/ocl/runtime.hpp"
#include "kernel_selector/sample/sample.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using namespace selector;

const std::array<std::pair<std::string, std::string>, 3> targets{
    {{"tgllp", "intel-iris-xe"}, {"dg2", "intel-arc-a770"}, {"pvc", "intel-max-1550"}}};

/// The bytes of registers that a thread may spill on each of the targets, by case and source file, as Debian 12's ocloc
/// 22.43 compiles them. Every other kernel must spill none. Lower these as the kernels improve.
const std::map<std::string, std::array<std::int64_t, 3>> known_spills{
    {"4608x3584 rows=512: fc_subgroups", {3200, 3328, 0}},
    {"queries=64: attention_tiled", {0, 0, 128}},
    {"combine: expert_combine", {1440, 1568, 0}},
};

std::map<std::string, Selection> typical_selections(const Context& context) {
  std::map<std::string, Selection> all;
  const auto add = [&](const std::string& name, const auto& params) { all.emplace(name, select(params, context)); };
  for (const auto& [n, k, layout] :
       {std::tuple{3584, 18944, Layout::osv16}, {4608, 3584, Layout::osv32}, {37888, 3584, Layout::osv64}}) {
    const WeightsFormat weights{layout == Layout::osv32 ? i4 : u4, n, k, 0, 128, f16, u8, 0, layout};
    for (const std::int64_t rows : {1, layout == Layout::osv32 ? 512 : 4}) {
      add(fmt::format("{}x{} rows={}", n, k, rows),
          FullyConnected{weights, rows, {}, {1e-6F}, {true, &operation("Silu"), true}});
    }
  }
  add("u8 head", FullyConnected{{u8, 152064, 3584, 0, 3584, f16, u8, 0, Layout::osv64}, 1});
  add("f16 product", FullyConnected{{f16, 768, 768, 0, 768, {}, {}, 0, Layout::osv32}, 1});
  for (const int queries : {1, 64}) {
    Attention attention{1, 28, 4, 128, 128, {}, f16, 128};
    attention.geometry.queries = queries;
    add(fmt::format("queries={}", queries), attention);
  }
  add("norm", RmsNorm{f16, f16, 8, 4096, 1e-6F, 0, RmsNorm::Residual::before});
  add("argmax", Reduce{Reduction::argmax, f32, {1 << 24}, {true}});
  add("combine", ExpertCombine{bf16, 8, 8, 7168, 64, true});
  add("routing", ExpertRouting{1, 128, 8, true});
  add("greedy", Sample{{make_draw(152064)}});
  add("top-k", Sample{{make_draw(152064, 0.7F, 50, 0.9F)}});
  add("top-p", Sample{{make_draw(152064, 0.7F, 0, 0.9F)}});
  add("layer norm", LayerNorm{8, 768, 1e-5F, true, true});
  add("convolution", Convolution{1, 1, 64, 64, Window(2, {56, 56, 3, 1, 1, 1, 1})});
  return all;
}

class IntelGpu : public testing::TestWithParam<std::size_t> {
 protected:
  void SetUp() override {
    if (shell("command -v ocloc").status != 0)
      GTEST_SKIP() << "SKIPPED: ocloc is not installed (Debian: intel-opencl-icd)";
  }

  /// From the assembly, since the compiler's messages mention only some spills.
  static std::int64_t spilled_bytes(const std::string& source, const std::string& options) {
    const fs::path folder = scratch_folder();
    write_file(folder / "kernel.cl", source);
    const Outcome built = shell(fmt::format(
        "IGC_ShaderDumpEnable=1 IGC_DumpToCustomDir={0} ocloc compile -file {0}/kernel.cl -device {1} -options '{2}' "
        "-out_dir {0}",
        quoted(folder), targets.at(GetParam()).first, options));
    EXPECT_EQ(built.status, 0) << built.out << built.err;
    std::int64_t bytes = 0;
    int kept = 0;
    for (const auto& entry : fs::directory_iterator(folder)) {
      // The attempts that the compiler gave up are dumped too, but have no .cos file.
      if (entry.path().extension() != ".cos") continue;
      ++kept;
      const std::string assembly = read_file(fs::path(entry).replace_extension(".asm"));
      constexpr std::string_view label = "//.spill size ";
      if (const std::size_t at = assembly.find(label); at != std::string::npos)
        bytes = std::stoll(assembly.substr(at + label.size(), 20));
    }
    EXPECT_EQ(kept, 1) << "the compiler's dumps are not as expected";
    return bytes;
  }
};

TEST_P(IntelGpu, KernelsCompileAndSpillNoMoreThanIsKnown) {
  const DeviceCaps device = with_overrides(described(targets.at(GetParam()).second), R"({"onednn": false})");
  for (const auto& [name, selection] : typical_selections({device})) {
    const std::string kernel(selection.winner().kernel);
    if (kernel.starts_with("fc_")) {
      EXPECT_THAT(kernel, testing::EndsWith("_subgroups"));
    }
    for (const Launch& launch : selection.plan().launches()) {
      const std::string key = fmt::format("{}: {}", name, launch.source);
      SCOPED_TRACE(key);
      EXPECT_LE(spilled_bytes(ocl::full_source(launch), launch.build_options),
                known_spills.contains(key) ? known_spills.at(key).at(GetParam()) : 0);
    }
  }
}

TEST_P(IntelGpu, ASpillIsSeen) {
  // More sums than 16 lanes have registers for.
  const std::string source = R"(
      __attribute__((intel_reqd_sub_group_size(16))) kernel void crowded(global float* x, int n) {
        float sums[160] = {0};
        for (int k = 0; k < n; ++k) {
          _Pragma("unroll") for (int i = 0; i < 160; ++i) sums[i] = sums[i] * x[k + get_global_id(0)] + i;
        }
        _Pragma("unroll") for (int i = 0; i < 160; ++i) x[i * n + get_global_id(0)] = sums[i];
      })";
  EXPECT_GT(spilled_bytes(source, "-cl-std=CL1.2"), 0);
}

INSTANTIATE_TEST_SUITE_P(, IntelGpu, testing::Range(std::size_t{0}, targets.size()),
                         [](const auto& entry) { return targets.at(entry.param).first; });

}  // namespace
}  // namespace nibble::test
