// No Intel GPU is needed: its offline compiler builds what the selector would run there.
#include "base/text.hpp"
#include "graph/ocl/runtime.hpp"
#include "kernel_selector/sample/sample.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using namespace selector;

std::vector<Selection> typical_selections(const Context& context) {
  std::vector<Selection> all;
  for (const auto& [n, k, layout] :
       {std::tuple{3584, 18944, Layout::osv16}, {4608, 3584, Layout::osv32}, {37888, 3584, Layout::osv64}}) {
    const WeightsFormat weights{layout == Layout::osv32 ? i4 : u4, n, k, 0, 128, f16, u8, 0, layout};
    for (const std::int64_t rows : {1, layout == Layout::osv32 ? 512 : 4})
      all.push_back(select(FullyConnected{weights, rows, {}, 1e-6F, true, &operation("Silu"), true}, context));
  }
  all.push_back(select(FullyConnected{{u8, 152064, 3584, 0, 3584, f16, u8, 0, Layout::osv64}, 1}, context));
  all.push_back(select(FullyConnected{{f16, 768, 768, 0, 768, {}, {}, 0, Layout::osv32}, 1}, context));
  for (const int queries : {1, 64}) {
    Attention attention{1, 28, 4, 128, 128, {}, f16, 128};
    attention.geometry.queries = queries;
    all.push_back(select(attention, context));
  }
  all.push_back(select(RmsNorm{f16, f16, 8, 4096, 1e-6F, 0, RmsNorm::Residual::before}, context));
  all.push_back(select(Reduce{Reduction::argmax, f32, {1 << 24}, {true}}, context));
  all.push_back(select(ExpertCombine{bf16, 8, 8, 7168, 64, true}, context));
  all.push_back(select(ExpertRouting{1, 128, 8, true}, context));
  for (const Draw& draw : {make_draw(152064), make_draw(152064, 0.7F, 50, 0.9F), make_draw(152064, 0.7F, 0, 0.9F)})
    all.push_back(select(Sample{{draw}}, context));
  all.push_back(select(LayerNorm{8, 768, 1e-5F, true, true}, context));
  all.push_back(select(Convolution{1, 1, 64, 64, Window(2, {56, 56, 3, 1, 1, 1, 1})}, context));
  return all;
}

class IntelGpu : public testing::TestWithParam<std::pair<std::string, std::string>> {};

TEST_P(IntelGpu, KernelsCompileAndTheGemvDoesNotSpill) {
  if (shell("command -v ocloc").status != 0)
    GTEST_SKIP() << "SKIPPED: ocloc is not installed (Debian: intel-opencl-icd)";
  const auto& [target, description] = GetParam();
  const DeviceCaps device = with_overrides(described(description), R"({"onednn": false})");
  for (const Selection& selection : typical_selections({device})) {
    const std::string kernel(selection.winner().kernel);
    if (kernel.starts_with("fc_")) {
      EXPECT_THAT(kernel, testing::EndsWith("_subgroups"));
    }
    for (const Launch& launch : selection.plan().launches) {
      const fs::path folder = scratch_folder();
      write_file(folder / "kernel.cl", ocl::full_source(launch));
      const Outcome built =
          shell(fmt::format("ocloc compile -file {} -device {} -options '{}' -out_dir {}", quoted(folder / "kernel.cl"),
                            target, launch.build_options, quoted(folder)));
      EXPECT_EQ(built.status, 0) << kernel << "\n" << built.out << built.err;
      if (kernel.starts_with("fc_gemv")) {
        EXPECT_THAT(lower_case(built.out + built.err), testing::Not(HasSubstr("spill"))) << selection.tuning_key;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, IntelGpu,
                         testing::Values(std::pair{"tgllp", "intel-iris-xe"}, std::pair{"dg2", "intel-arc-a770"},
                                         std::pair{"pvc", "intel-max-1550"}),
                         [](const auto& entry) { return entry.param.first; });

}  // namespace
}  // namespace nibble::test
