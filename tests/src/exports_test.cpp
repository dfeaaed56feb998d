// Comparisons with models that optimum-intel exported. NIBBLE_TEST_EXPORTS names the folder that tools/get-exports
// fills.
#include "base/npy.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/lean_layers.hpp"

namespace nibble::test {
namespace {

fs::path folder_from(const char* variable, const std::string& name) {
  const char* root = std::getenv(variable);
  return root != nullptr && fs::exists(fs::path(root) / name) ? fs::path(root) / name : fs::path();
}

struct Errors {
  double exact, by_default;
};

/// As the tests below print them on PoCL 3.1.
const std::map<std::string, Errors> measured{
    {"smollm2", {2.9e-6, 6.7e-4}},
    {"smollm2-cut", {4.9e-7, 7.9e-5}},
    {"llama-asym", {2.0e-6, 4.1e-4}},
    {"llama-sym", {2.1e-6, 4.0e-4}},
    {"qwen2-asym", {1.5e-6, 2.2e-4}},
    {"qwen2-sym", {1.6e-6, 2.3e-4}},
    {"qwen3-asym", {2.1e-6, 4.0e-4}},
    {"qwen3-sym", {2.2e-6, 4.0e-4}},
    {"mistral-asym", {2.2e-6, 4.1e-4}},
    {"phi3-asym", {2.5e-6, 4.8e-4}},
    {"gemma2-asym", {1.4e-6, 2.8e-4}},
    {"mixtral-asym", {2.0e-6, 4.1e-4}},
    {"qwen3_moe-asym", {2.0e-6, 3.6e-4}},
    {"qwen2_moe-asym", {1.8e-6, 2.9e-4}},
    {"gpt_oss-sym32", {9.2e-7, 1.7e-4}},
    {"gpt_oss-mxfp4", {5.7e-7, 2.0e-4}},
    {"granitemoe-asym", {7.2e-7, 2.1e-5}},
    {"gemma3-asym", {1.5e-6, 2.8e-4}},
    {"gemma4-asym", {2.4e-6, 4.7e-4}},
    {"gemma4_moe-asym", {2.2e-6, 4.5e-4}},
    {"2025/llama-asym", {2.0e-6, 4.1e-4}},
    {"2025/qwen2-asym", {1.5e-6, 2.2e-4}},
    {"2025/qwen3-asym", {2.1e-6, 4.0e-4}},
    {"2025/mistral-asym", {2.2e-6, 4.1e-4}},
    {"2025/phi3-asym", {2.5e-6, 4.8e-4}},
    {"2025/gemma2-asym", {3.5e-6, 8.5e-4}},
    {"minilm-fp16", {1.7e-6, 1.7e-6}},
    {"minilm-int8", {1.6e-6, 1.6e-6}},
    {"distilgpt2-fp16", {5.0e-7, 4.8e-5}},
    {"distilgpt2-int8", {6.3e-7, 8.4e-5}},
    {"t5-fp16", {5.3e-6, 1.1e-3}},
    {"t5-int8", {4.3e-6, 5.3e-4}},
    {"vit-fp16", {1.4e-6, 1.4e-6}},
    {"vit-int8", {1.6e-6, 1.6e-6}},
    {"resnet18-fp16", {1.6e-7, 1.6e-7}},
    {"resnet18-int8", {3.9e-7, 3.9e-7}},
    {"operations/convolution", {5.6e-8, 5.6e-8}},
    {"operations/pooling", {0, 0}},
    {"operations/normalisation", {7.2e-8, 7.2e-8}},
    {"operations/movement", {0, 0}},
    {"operations/indexing", {0, 0}},
    {"operations/elementwise", {3.0e-5, 3.0e-5}},
    {"operations/resampling", {4.8e-7, 4.8e-7}},
    {"operations/sampling", {6.4e-7, 6.4e-7}},
    {"operations/recurrent", {1.5e-7, 1.5e-7}},
    {"operations/loops", {1.1e-7, 1.1e-7}},
    {"samples", {2.4e-7, 2.4e-7}},
};

/// Three times what was measured. A GPU sums in another order and its tensor cores narrow more, so there a model may
/// also have three times the H200's worst in docs/performance.md.
Errors allowed_errors(const std::string& model) {
  constexpr double f32_rounding = 3e-7;
  constexpr Errors worst_on_h200{1.9e-6, 1.8e-3};
  const selector::DeviceCaps device = open_runtime("", {})->caps();
  const double exact = std::max(measured.at(model).exact, device.gpu ? worst_on_h200.exact : f32_rounding);
  const bool has_products =
      !model.starts_with("operations/") || model == "operations/convolution" || model == "operations/recurrent";
  const bool on_tensor_cores = device.has_mma() && has_products;
  return {3 * exact,
          3 * std::max({exact, measured.at(model).by_default, on_tensor_cores ? worst_on_h200.by_default : 0})};
}

std::string test_name(const testing::TestParamInfo<std::string>& entry) {
  std::string name = entry.param;
  std::ranges::replace_if(
      name, [](char c) { return c == '-' || c == '/'; }, '_');
  return name;
}

std::vector<std::string> kernels_of(const fs::path& model, std::int64_t tokens) {
  std::vector<std::string> kernels;
  for (const NodeReport& node :
       Core().explain(model, "", {}, {{"input_ids", {1, tokens}}, {"position_ids", {1, tokens}}}).nodes) {
    kernels.push_back(fmt::format("{} {} {} {} {}", node.kernel, node.details, node.weights_layout, node.knobs,
                                  to_string(node.shape)));
  }
  return kernels;
}

/// These models' matrices are too small for sorting their rows to pay, so it takes force.
Options with_grouped_experts(const fs::path& model) {
  const selector::DeviceCaps device = open_runtime("", {})->caps();
  const char* kernel = device.wgmma ? "fc_tiled_wgmma" : device.has_mma() ? "fc_tiled_mma" : "fc_tiled";
  Options options;
  for (const NodeReport& node : Core().explain(model, "").nodes) {
    if (node.primitive == "fully_connected" && node.details.find("experts=") != std::string::npos)
      options.force_kernel.push_back(fmt::format("{}={}", node.name, kernel));
  }
  return options;
}

/// For factors on the residuals, a shared expert, or the tables of a second rotation, which are computed once.
const std::map<std::string, std::int64_t> more_launches{
    {"granitemoe-asym", 10}, {"qwen2_moe-asym", 12}, {"gemma3-asym", 11}};

class Exports : public testing::TestWithParam<std::string> {};

TEST_P(Exports, MatchOpenVinoInSevenLaunchesALayer) {
  const fs::path path = folder_from("NIBBLE_TEST_EXPORTS", GetParam());
  if (path.empty()) GTEST_SKIP() << "SKIPPED: there is no export of " << GetParam() << "; tools/get-exports makes them";
  const Integers tokens = read_npy(path / "tokens.npy").to_integers();
  const Tensor expected = read_npy(path / "logits.npy");
  const std::int64_t steps = expected.get_shape()[0];
  const std::int64_t prompt = std::ssize(tokens) - steps + 1;
  const double exact_error =
      relative_error(bench::forced_logits(Core().compile_model(path, "", exact()), tokens, prompt), expected);
  const Errors allowed = allowed_errors(GetParam());
  EXPECT_LE(exact_error, allowed.exact);

  const CompiledModel model = Core().compile_model(path);
  const Tensor logits = bench::forced_logits(model, tokens, prompt);
  EXPECT_LE(relative_error(logits, expected), allowed.by_default);
  const auto best = [](const Tensor& rows, std::int64_t row) {
    const std::span values(rows.data<float>() + row * rows.get_shape()[1], rows.get_shape()[1]);
    return std::ranges::max_element(values) - values.begin();
  };
  std::int64_t same = 0;
  for (std::int64_t row = 0; row < steps; ++row) same += best(logits, row) == best(expected, row) ? 1 : 0;
  EXPECT_GE(100 * same, 95 * steps);
  fmt::print("{}: error {:.1e} in f32, {:.1e} by default; the same top token in {} of {} steps\n", GetParam(),
             exact_error, relative_error(logits, expected), same, steps);

  Options narrow;
  narrow.kv_cache_type = u8;
  const double u8_error =
      relative_error(bench::forced_logits(Core().compile_model(path, "", narrow), tokens, prompt), expected);
  fmt::print("{}: error {:.1e} with a u8 KV cache\n", GetParam(), u8_error);
  // A router's near ties go the other way more often, so a mixture is left out.
  const bool is_mixture = GetParam().starts_with("mixtral") || GetParam().starts_with("gpt_oss") ||
                          GetParam().find("moe") != std::string::npos;
  if (!is_mixture) {
    EXPECT_LE(u8_error, GetParam() == "smollm2" ? 6e-2 : 4e-2);
  }

  Options separate;
  separate.force_kernel = {"decoder_separate"};
  InferRequest request = Core().compile_model(path, "", separate).create_infer_request();
  step(request, integers({1, 1}, {5}), 0);
  const std::vector<NodeReport> nodes = request.get_selection().nodes;
  const auto is_attention = [](const NodeReport& node) { return node.primitive == "cached_attention"; };
  ASSERT_EQ(2 * std::ranges::count_if(nodes, is_attention), std::ssize(request.query_state()));
  std::int64_t launches = 0;
  for (auto node = std::ranges::find_if(nodes, is_attention); launches == 0 || !is_attention(*node); ++node)
    launches += node->launches;
  const bool has_experts = std::ranges::count(nodes, "expert_routing", &NodeReport::primitive) > 0;
  EXPECT_LE(launches, more_launches.contains(GetParam()) ? more_launches.at(GetParam()) : has_experts ? 8 : 7);
  EXPECT_EQ(has_experts, is_mixture);
  if (has_experts) {
    const Options grouped = with_grouped_experts(path);
    EXPECT_GE(grouped.force_kernel.size(), request.query_state().size());
    const double error =
        relative_error(bench::forced_logits(Core().compile_model(path, "", grouped), tokens, prompt), expected);
    EXPECT_LE(error, allowed.by_default);
    fmt::print("{}: error {:.1e} with grouped experts\n", GetParam(), error);
  }

  const Explanation on_h200 =
      Core().explain(path, "tools/devices/nvidia-h200.json", {}, {{"input_ids", {1, 1}}, {"position_ids", {1, 1}}});
  // One launch, and the one that readies it, serve all layers.
  std::int64_t region_launches = 0;
  for (const NodeReport& node : on_h200.nodes) {
    const bool served = node.kernel == "decoder_persistent_mma";
    EXPECT_TRUE(served || !is_attention(node)) << node.name << ": " << node.candidates.back().rejected;
    region_launches += served ? node.launches : 0;
  }
  EXPECT_EQ(region_launches, 2);
  EXPECT_THAT(on_h200.batching, HasSubstr("Requests share steps"));
  EXPECT_LE(10 * on_h200.summary.weight_bytes,
            13 * static_cast<std::int64_t>(fs::file_size(path / "openvino_model.bin")));
}

INSTANTIATE_TEST_SUITE_P(, Exports,
                         testing::Values("smollm2", "smollm2-cut", "llama-asym", "llama-sym", "qwen2-asym", "qwen2-sym",
                                         "qwen3-asym", "qwen3-sym", "mistral-asym", "phi3-asym", "gemma2-asym",
                                         "mixtral-asym", "qwen3_moe-asym", "qwen2_moe-asym", "gpt_oss-sym32",
                                         "gpt_oss-mxfp4", "granitemoe-asym", "gemma3-asym", "2025/llama-asym",
                                         "2025/qwen2-asym", "2025/qwen3-asym", "2025/mistral-asym", "2025/phi3-asym",
                                         "2025/gemma2-asym"),
                         test_name);

/// Their layers differ in their heads, and end in nodes that the persistent decoder does not take.
class UnevenExports : public testing::TestWithParam<std::string> {};

TEST_P(UnevenExports, MatchOpenVinoInTwelveLaunchesALayer) {
  const fs::path path = folder_from("NIBBLE_TEST_EXPORTS", GetParam());
  if (path.empty()) GTEST_SKIP() << "SKIPPED: there is no export of " << GetParam() << "; tools/get-exports makes them";
  const Integers tokens = read_npy(path / "tokens.npy").to_integers();
  const Tensor expected = read_npy(path / "logits.npy");
  const auto error_with = [&](const Options& options) {
    const std::int64_t prompt = std::ssize(tokens) - expected.get_shape()[0] + 1;
    return relative_error(bench::forced_logits(Core().compile_model(path, "", options), tokens, prompt), expected);
  };
  const Errors errors{error_with(exact()), error_with({})};
  EXPECT_LE(errors.exact, allowed_errors(GetParam()).exact);
  EXPECT_LE(errors.by_default, allowed_errors(GetParam()).by_default);
  fmt::print("{}: error {:.1e} in f32, {:.1e} by default\n", GetParam(), errors.exact, errors.by_default);
  const Explanation explanation = Core().explain_step(path, {}, "tools/devices/nvidia-h200.json");
  EXPECT_THAT(primitives_of(explanation), testing::Contains("cached_attention").Times(4));
  EXPECT_THAT(primitives_of(explanation),
              testing::Contains("expert_routing").Times(GetParam().find("moe") != std::string::npos ? 4 : 0));
  expect_lean_layers(path);
}

INSTANTIATE_TEST_SUITE_P(, UnevenExports, testing::Values("gemma4-asym", "gemma4_moe-asym"), test_name);

TEST(SyntheticModels, CompileToTheSameKernelsAsRealExports) {
  const fs::path real = folder_from("NIBBLE_TEST_EXPORTS", "qwen2-asym");
  if (real.empty()) GTEST_SKIP() << "SKIPPED: there is no export of qwen2-asym; tools/get-exports makes it";
  for (const std::int64_t tokens : {1, 50})
    EXPECT_THAT(kernels_of(tiny_model(), tokens), testing::UnorderedElementsAreArray(kernels_of(real, tokens)));
}

/// Runs the steps of one case that tools/models/expected_outputs.py recorded, and returns the largest error.
double error_of_case(const CompiledModel& model, const fs::path& folder) {
  InferRequest request = model.create_infer_request();
  double largest = 0;
  for (int step = 0; step == 0 || fs::exists(folder / std::to_string(step)); ++step) {
    const auto file = [&](const char* kind, std::size_t i) {
      return read_npy(folder / fmt::format("{}/{}/{}.npy", step, kind, i));
    };
    for (std::size_t i = 0; i < model.inputs().size(); ++i) request.set_input_tensor(i, file("inputs", i));
    request.infer();
    for (std::size_t i = 0; i < model.outputs().size(); ++i)
      largest = std::max(largest, relative_error(request.get_output_tensor(i), file("expected", i)));
  }
  return largest;
}

class OtherExports : public testing::TestWithParam<std::string> {};

TEST_P(OtherExports, MatchOpenVino) {
  const fs::path path = folder_from("NIBBLE_TEST_EXPORTS", GetParam());
  if (path.empty()) GTEST_SKIP() << "SKIPPED: there is no export of " << GetParam() << "; tools/get-exports makes them";
  const Errors allowed = allowed_errors(GetParam());
  std::array<double, 2> largest{};
  ASSERT_FALSE(fs::is_empty(path / "cases"));
  for (const auto& entry : fs::directory_iterator(path / "cases")) {
    const fs::path& cases = entry.path();
    for (const bool narrows : {false, true}) {
      const CompiledModel model =
          Core().compile_model(path / (cases.filename().string() + ".xml"), "", narrows ? Options{} : exact());
      for (const auto& one : fs::directory_iterator(cases)) {
        const double error = error_of_case(model, one);
        EXPECT_LE(error, narrows ? allowed.by_default : allowed.exact) << one;
        largest[narrows] = std::max(largest[narrows], error);
      }
    }
  }
  fmt::print("{}: error {:.1e} in f32, {:.1e} by default\n", GetParam(), largest[0], largest[1]);
}

INSTANTIATE_TEST_SUITE_P(, OtherExports,
                         testing::Values("minilm-fp16", "minilm-int8", "distilgpt2-fp16", "distilgpt2-int8", "t5-fp16",
                                         "t5-int8", "vit-fp16", "vit-int8", "resnet18-fp16", "resnet18-int8",
                                         "operations/convolution", "operations/pooling", "operations/normalisation",
                                         "operations/movement", "operations/indexing", "operations/elementwise",
                                         "operations/resampling", "operations/sampling", "operations/recurrent",
                                         "operations/loops"),
                         test_name);

class IrSamples : public testing::TestWithParam<std::string> {};

TEST_P(IrSamples, GiveTheirExpectedOutputs) {
  const fs::path folder = folder_from("NIBBLE_IR_SAMPLES", GetParam());
  if (folder.empty()) GTEST_SKIP() << "SKIPPED: NIBBLE_IR_SAMPLES does not name a folder with " << GetParam();
  InferRequest request = Core().compile_model(folder / "model.xml", "", exact()).create_infer_request();
  for (const auto& file : fs::directory_iterator(folder / "inputs"))
    request.set_tensor(file.path().stem(), read_npy(file));
  request.infer();
  for (const auto& file : fs::directory_iterator(folder / "expected"))
    EXPECT_LE(relative_error(request.get_tensor(file.path().stem()), read_npy(file)), allowed_errors("samples").exact)
        << file;
}

INSTANTIATE_TEST_SUITE_P(, IrSamples, testing::Values("scalar", "bert", "gpt2", "t5-encoder", "t5-decoder"), test_name);

}  // namespace
}  // namespace nibble::test
