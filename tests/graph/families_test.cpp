// The model families whose exports need patterns of their own, as synthetic models. exports_test.cpp has real ones.
#include "tests/support/language_model.hpp"

namespace nibble::test {
namespace {

using models::Architecture;
using models::ExpertSpelling;
using testing::Contains;
using testing::Field;
using testing::Not;

Architecture small(const std::string& family, const std::string& members = "") {
  const fs::path folder = scratch_folder();
  write_file(folder / "config.json", fmt::format(R"({{"model_type": "{}", "vocab_size": 64, "hidden_size": 128,
      "intermediate_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2,
      "num_key_value_heads": 1, "head_dim": 64, "num_local_experts": 16, "num_experts_per_tok": 2 {}}})",
                                                 family, members));
  return models::find_architecture(folder);
}

fs::path written(const Architecture& architecture) { return models::write_synthetic(architecture, scratch_folder()); }

Explanation on_h200(const fs::path& model, std::int64_t tokens, const std::vector<std::string>& forced = {}) {
  Options options;
  options.force_kernel = forced;
  return Core().explain_step(model, {tokens, 100}, "tools/devices/nvidia-h200.json", options);
}

/// From the last attention but one to the last. Earlier layers also compute the tables of their rotations.
std::int64_t launches_a_layer(const std::vector<NodeReport>& nodes) {
  const auto is_attention = [](const NodeReport& node) { return node.primitive == "cached_attention"; };
  std::int64_t launches = 0;
  for (auto node = std::find_if(nodes.rbegin(), nodes.rend(), is_attention); launches == 0 || !is_attention(*node);
       ++node)
    launches += node->launches;
  return launches;
}

struct Family {
  std::string name;
  std::function<Architecture()> architecture;
  std::int64_t launches;
};

std::ostream& operator<<(std::ostream& out, const Family& family) { return out << family.name; }

Architecture changed(Architecture architecture, const std::function<void(Architecture&)>& change) {
  change(architecture);
  return architecture;
}

const Family families[]{
    {"gpt_oss", [] { return small("gpt_oss"); }, 8},
    {"gpt_oss_mxfp4",
     [] { return changed(small("gpt_oss"), [](auto& a) { a.weight_format = models::WeightFormat::mxfp4; }); }, 8},
    {"granitemoe",
     [] {
       return small("granitemoe",
                    R"(, "num_local_experts": 40, "residual_multiplier": 0.22, "embedding_multiplier": 12)");
     },
     10},
    {"qwen2_moe", [] { return small("qwen2_moe", R"(, "shared_expert_intermediate_size": 256)"); }, 12},
    {"gemma3", [] { return small("gemma3", R"(, "sliding_window_pattern": 2, "num_hidden_layers": 4)"); }, 7},
    {"soft_cap", [] { return changed(small("llama"), [](auto& a) { a.soft_cap = 50; }); }, 5},
    {"experts_of_mixed_types", [] { return changed(small("mixtral"), [](auto& a) { a.ratio = 0.5; }); }, 12},
};

class Families : public testing::TestWithParam<Family> {};

TEST_P(Families, TakeTheTunedPath) {
  const fs::path model = written(GetParam().architecture());
  const Explanation separate = on_h200(model, 1, {"decoder_separate"});
  ASSERT_THAT(separate.nodes, Contains(Field(&NodeReport::primitive, "cached_attention")).Times(testing::Ge(2)));
  EXPECT_LE(launches_a_layer(separate.nodes), GetParam().launches);
  EXPECT_LE(10 * separate.summary.weight_bytes,
            13 * static_cast<std::int64_t>(fs::file_size(model / "openvino_model.bin")));
  EXPECT_EQ(compiled_graph(model).step_rules.cannot_share, "");
  for (const std::int64_t rows : {1, 8}) {
    const Explanation whole = on_h200(model, rows);
    std::int64_t launches = 0;
    for (const NodeReport& node : whole.nodes) launches += node.kernel == "decoder_persistent_mma" ? node.launches : 0;
    EXPECT_EQ(launches, 2) << "one region, with its first launch, should serve all layers of " << rows << " rows";
    EXPECT_THAT(whole.summary.slow_paths, testing::Each(Field(&SlowPath::what, HasSubstr("take a stage each"))));
  }
}

INSTANTIATE_TEST_SUITE_P(, Families, testing::ValuesIn(families), [](const auto& entry) { return entry.param.name; });

TEST(Families20b, GptOssGetsTheTensorCoresAndThePersistentDecoder) {
  Architecture architecture = models::find_architecture("gpt-oss-20b");
  architecture.layers = 1, architecture.experts = 4, architecture.vocabulary = 64;
  architecture.weight_format = models::WeightFormat::mxfp4;
  const fs::path model = written(architecture);
  const auto kernel_of = [](const Explanation& explanation, const std::string& name) {
    return std::ranges::find(explanation.nodes, "layers.0." + name, &NodeReport::name)->kernel;
  };
  for (const std::int64_t rows : {1, 2})
    EXPECT_EQ(kernel_of(on_h200(model, rows), "gate_up_proj"), "decoder_persistent_mma");
  // So many rows share these large experts that grouping them wins.
  EXPECT_EQ(kernel_of(on_h200(model, 8), "gate_up_proj"), "fc_tiled_wgmma");
  const Explanation prefill = on_h200(model, 512);
  EXPECT_EQ(kernel_of(prefill, "gate_up_proj"), "fc_tiled_wgmma");
  EXPECT_EQ(kernel_of(prefill, "down_proj"), "fc_tiled_wgmma");
  EXPECT_EQ(kernel_of(prefill, "attention"), "attention_wgmma");
  EXPECT_THAT(prefill.summary.slow_paths, testing::IsEmpty());
  fs::remove_all(model);
}

TEST(FamiliesWithWideHeads, AreToldThatAttentionLeavesTheTensorCores) {
  const fs::path model = written(changed(small("llama"), [](auto& a) { a.head_dim = 512; }));
  for (const std::int64_t tokens : {1, 512}) {
    EXPECT_THAT(on_h200(model, tokens).summary.slow_paths,
                Contains(AllOf(Field(&SlowPath::what, HasSubstr("attention_tiled runs in place of")),
                               Field(&SlowPath::why, HasSubstr("heads of 512")))));
  }
}

/// One step of a few tokens, which builds few kernels.
void expect_fused_as_unfused(Architecture architecture) {
  architecture.layers = 1;
  const fs::path path = written(architecture);
  const Tensor tokens = integers({1, 5}, {3, 60, 17, 3, 41});
  InferRequest fused = Core().compile_model(path, "", exact()).create_infer_request();
  InferRequest plain = Core().compile_model(path, "", unfused()).create_infer_request();
  EXPECT_LE(relative_error(step(fused, tokens, 0), step(plain, tokens, 0)), 1e-5);
  EXPECT_THAT(primitives_of(fused.get_selection()), AllOf(Contains("expert_routing"), Not(Contains("softmax"))));
}

TEST(FusedFamilies, SortedExpertsASharedOneAndASoftCapComputeWhatTheFileSpells) {
  expect_fused_as_unfused(changed(small("granitemoe"), [](auto& a) {
    a.experts = 5, a.shared_intermediate = 128, a.soft_cap = 1.5, a.score_factor = 0.2;
  }));
}

}  // namespace
}  // namespace nibble::test
