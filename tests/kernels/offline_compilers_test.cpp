// No GPU is needed: the vendors' compilers build what the selector would run on one. tools/get-compilers installs them.
#include <set>

#include "graph/ocl/runtime.hpp"
#include "kernel_selector/experts/expert_product.hpp"
#include "kernel_selector/recurrent/recurrent.hpp"
#include "kernel_selector/sample/sample.hpp"
#include "kernel_selector/xmx.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using namespace selector;

struct Target {
  /// The compiler's name for it, and its file in tools/devices/.
  std::string name, description;
  /// The variable that names what it needs beyond Debian 12's packages.
  const char* variable = nullptr;
};

void PrintTo(const Target& target, std::ostream* out) { *out << target.name; }

FullyConnected gate_up(const WeightsFormat& weights, std::int64_t rows) {
  return {weights, rows, {}, {1e-6F}, {true, &operation("Silu"), true}};
}

Attention causal(std::int64_t heads, std::int64_t kv_heads, std::int64_t dim, DataType cache, int queries) {
  Attention attention{1, heads, kv_heads, dim, dim, {}, cache, dim};
  attention.causal = attention.padding = true;
  attention.q_epsilon = attention.k_epsilon = 1e-6F;
  attention.geometry.queries = queries;
  return attention;
}

/// The default launches for a few cases of each main kernel, or with NIBBLE_TEST_ALL_KERNELS for many.
std::map<std::string, Launch> default_launches(const DeviceCaps& device) {
  std::map<std::string, Launch> all;
  std::set<std::string> sources;
  const auto add = [&](const std::string& name, const auto& params) {
    for (const Launch& launch : select(params, {device}).plan().launches()) {
      if (sources.insert(ocl::full_source(launch)).second) all.emplace(name + ": " + launch.source, launch);
    }
  };
  const auto add_product = [&](DataType type, Layout layout, std::int64_t rows) {
    const WeightsFormat weights = type == f16 || type == f32
                                      ? WeightsFormat{type, 4608, 3584, 0, 3584, {}, {}, 0, layout}
                                      : WeightsFormat{type, 4608, 3584, 0, type == u8 ? 3584 : 128, f16, u8, 0, layout};
    add(fmt::format("{} {} rows={}", to_string(type), to_string(layout), rows), gate_up(weights, rows));
  };
  const auto add_attention = [&](std::int64_t heads, std::int64_t dim, DataType cache, int queries) {
    add(fmt::format("heads={}x{} {} queries={}", heads, dim, to_string(cache), queries),
        causal(heads, 4, dim, cache, queries));
  };
  add_product(u4, Layout::osv16, 1);
  for (const std::int64_t rows : {1, 4}) add_product(u8, Layout::osv64, rows);
  add_product(u4, Layout::osv64, 8);
  add_product(i4, Layout::osv32, 512);
  add("by expert", ExpertProduct{gate_up({u4, 1536, 2048, 128, 128, f16, u8, 0, Layout::osv32}, 1), 4096, 8, 8});
  for (const int queries : {1, 512}) add_attention(28, 128, f16, queries);
  add_attention(16, 64, u8, 1);
  add("delta rule", DeltaRule{32, 128, 128, 0.09F, 1e-6F, 1e-6F, 512, 8, 8});
  add("norm", RmsNorm{f16, f16, 8, 4096, 1e-6F, 0, RmsNorm::Residual::before});
  add("argmax", Reduce{Reduction::argmax, f32, {1 << 24}, {true}});
  add("combine", ExpertCombine{bf16, 8, 8, 7168, 64, true});
  add("routing", ExpertRouting{1, 512, 10, true});
  add("greedy", Sample{{make_draw(152064)}});
  add("top-k", Sample{{make_draw(152064, 0.7F, 50, 0.9F)}});
  add("top-p", Sample{{make_draw(152064, 0.7F, 0, 0.9F)}});
  add("layer norm", LayerNorm{8, 768, 1e-5F, true, true});
  add("convolution", Convolution{1, 1, 64, 64, Window(2, {56, 56, 3, 1, 1, 1, 1})});
  if (device.xmx > 0) all.emplace("xmx_probe", xmx_probe(device));
  if (std::getenv("NIBBLE_TEST_ALL_KERNELS") == nullptr) return all;

  for (const Layout layout : {Layout::osv16, Layout::osv32, Layout::osv64}) {
    for (const DataType type : {u4, u8, nf4, f16, f32}) {
      for (const std::int64_t rows : {1, 2, 4, 8, 16, 32, 512}) add_product(type, layout, rows);
    }
  }
  for (const int queries : {1, 512}) {
    for (const DataType cache : {f16, u8, f32}) {
      for (const auto& [heads, dim] : {std::pair{4, 96}, {16, 64}, {28, 128}, {64, 128}, {8, 256}})
        add_attention(heads, dim, cache, queries);
    }
  }
  return all;
}

/// The number after each `label` in the text, summed.
std::int64_t figure_after(const std::string& text, std::string_view label) {
  std::int64_t sum = 0;
  for (std::size_t at = text.find(label); at != std::string::npos; at = text.find(label, at + 1))
    sum += std::stoll(text.substr(at + label.size(), 20));
  return sum;
}

class OfflineCompiler : public testing::TestWithParam<Target> {
 protected:
  void need(const std::string& program) {
    const char* const variable = GetParam().variable;
    const char* const value = variable != nullptr ? std::getenv(variable) : "";
    if (value == nullptr || shell("command -v " + program).status != 0)
      GTEST_SKIP() << "SKIPPED: needs " << program << " and what tools/get-compilers installs";
    named_ = value;
  }

  static DeviceCaps device() { return with_overrides(described(GetParam().description), R"({"onednn": false})"); }

  std::string named_;
};

class IntelGpu : public OfflineCompiler {
 protected:
  void SetUp() override { need("ocloc"); }

  struct Compiled {
    std::int64_t spilled_bytes = 0;
    bool has_dpas = false;
  };

  /// From the dumps, since the compiler's messages mention only some spills, and not whether it has used the matrix
  /// units.
  Compiled compile(const std::string& source, const std::string& options) const {
    const fs::path folder = scratch_folder();
    write_file(folder / "kernel.cl", source);
    const Outcome built = shell(fmt::format(
        "IGC_ShaderDumpEnable=1 IGC_DumpToCustomDir={0} {1} compile -file {0}/kernel.cl -device {2} -options '{3}' "
        "-out_dir {0}",
        quoted(folder), named_.empty() ? "ocloc" : named_, GetParam().name, options));
    EXPECT_EQ(built.status, 0) << built.out << built.err;
    Compiled result;
    int kept = 0;
    for (const fs::path& entry : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
      if (entry.extension() == ".asm") result.has_dpas |= read_file(entry).find(" dpas.8x8 ") != std::string::npos;
      // Attempts that the compiler gave up are dumped too. Only the one it kept has a .cos file, or later a .zeinfo.
      if (entry.extension() != (named_.empty() ? ".cos" : ".zeinfo")) continue;
      ++kept;
      result.spilled_bytes = named_.empty()
                                 ? figure_after(read_file(fs::path(entry).replace_extension(".asm")), "//.spill size ")
                                 : figure_after(read_file(entry), "spill_size:");
    }
    EXPECT_EQ(kept, 1) << "the compiler's dumps are not as expected";
    if (std::getenv("NIBBLE_TEST_KEEP") == nullptr) fs::remove_all(folder);
    return result;
  }
};

TEST_P(IntelGpu, DefaultKernelsSpillNothingAndUseTheMatrixUnits) {
  std::set<std::string> on_matrix_units;
  for (const auto& [name, launch] : default_launches(device())) {
    SCOPED_TRACE(name);
    const Compiled compiled = compile(ocl::full_source(launch), launch.build_options);
    EXPECT_EQ(compiled.spilled_bytes, 0);
    if (compiled.has_dpas) on_matrix_units.insert(name.starts_with("by expert") ? name : launch.source);
  }
  const std::set<std::string> expected{"attention_xmx", "by expert: fc_xmx", "fc_xmx", "xmx_probe"};
  EXPECT_EQ(on_matrix_units, device().xmx > 0 ? expected : std::set<std::string>{});
}

TEST_P(IntelGpu, ASpillIsSeen) {
  // More sums than 16 lanes have registers for.
  const std::string source = R"(
      __attribute__((intel_reqd_sub_group_size(16))) kernel void crowded(global float* x, int n) {
        float sums[300] = {0};
        for (int k = 0; k < n; ++k) {
          _Pragma("unroll") for (int i = 0; i < 300; ++i) sums[i] = sums[i] * x[k + get_global_id(0)] + i;
        }
        _Pragma("unroll") for (int i = 0; i < 300; ++i) x[i * n + get_global_id(0)] = sums[i];
      })";
  EXPECT_GT(compile(source, "-cl-std=CL1.2").spilled_bytes, 0);
}

class AmdGpu : public OfflineCompiler {
 protected:
  void SetUp() override { need("clang-19"); }
};

TEST_P(AmdGpu, DefaultKernelsSpillNothingAndHandOverAtDeviceScope) {
  const fs::path source = scratch_folder() / "kernel.cl";
  int handovers = 0;
  for (const auto& [name, launch] : default_launches(device())) {
    SCOPED_TRACE(name);
    write_file(source, ocl::full_source(launch));
    const Outcome built = shell(
        fmt::format("clang-19 -x cl {} -target amdgcn-amd-amdhsa -mcpu={} --rocm-device-lib-path={} -O3 -S -o - {}",
                    launch.build_options, GetParam().name, quoted(fs::path(named_)), quoted(source)));
    ASSERT_EQ(built.status, 0) << built.err;
    EXPECT_EQ(figure_after(built.out, ".wavefront_size:"), device().subgroup_size);
    EXPECT_EQ(figure_after(built.out, ".vgpr_spill_count:"), 0);
    if (launch.defines.str().find("DEVICE_ATOMICS") == std::string::npos) continue;
    ++handovers;
    // Each chiplet of an MI300 has a second-level cache of its own, which only such a fence writes back.
    EXPECT_THAT(built.out, HasSubstr(GetParam().name == "gfx942" ? "buffer_wbl2 sc1" : "buffer_gl1_inv"));
  }
  EXPECT_GE(handovers, 2);
}

const auto by_name = [](const testing::TestParamInfo<Target>& entry) { return entry.param.name; };

INSTANTIATE_TEST_SUITE_P(, IntelGpu,
                         testing::Values(Target{"tgllp", "intel-iris-xe"}, Target{"dg2", "intel-arc-a770"},
                                         Target{"pvc", "intel-max-1550"},
                                         Target{"bmg", "intel-arc-b580", "NIBBLE_TEST_NEW_OCLOC"},
                                         Target{"lnl", "intel-lunar-lake", "NIBBLE_TEST_NEW_OCLOC"}),
                         by_name);
INSTANTIATE_TEST_SUITE_P(, AmdGpu,
                         testing::Values(Target{"gfx1100", "amd-rx-7900-xtx", "NIBBLE_TEST_ROCM_BITCODE"},
                                         Target{"gfx942", "amd-mi300x", "NIBBLE_TEST_ROCM_BITCODE"}),
                         by_name);

}  // namespace
}  // namespace nibble::test
