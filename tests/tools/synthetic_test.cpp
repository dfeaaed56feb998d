#include <nlohmann/json.hpp>

#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using Json = nlohmann::json;
using models::Architecture;
using testing::Contains;

Json small_config(const std::string& members) {
  Json config = Json::parse(R"({"model_type": "llama", "vocab_size": 100, "hidden_size": 128, "intermediate_size": 256,
      "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2})");
  config.update(Json::parse("{" + members + "}"));
  return config;
}

fs::path saved(const std::string& text) {
  const fs::path folder = scratch_folder();
  write_file(folder / "config.json", text);
  return folder;
}

Architecture read(const std::string& members) { return models::find_architecture(saved(small_config(members).dump())); }

std::vector<std::string> nodes_of(const fs::path& model) {
  Options own_kernels;
  own_kernels.force_kernel = {"decoder_separate"};
  std::vector<std::string> nodes;
  for (const NodeReport& node : Core()
                                    .explain(model, "tools/devices/nvidia-h200.json", own_kernels,
                                             {{"input_ids", {1, 1}}, {"position_ids", {1, 1}}})
                                    .nodes)
    nodes.push_back(fmt::format("{} {} {}", node.kernel, node.details, to_string(node.shape)));
  return nodes;
}

std::vector<std::string> nodes_of(const Architecture& architecture) {
  return nodes_of(models::write_synthetic(architecture, scratch_folder()));
}

TEST(ModelConfigs, ReadAsTransformersReadsThem) {
  const Architecture nulls = read(R"("head_dim": null, "num_key_value_heads": null, "rope_scaling": null)");
  EXPECT_EQ(std::pair(nulls.head_dim, nulls.kv_heads), std::pair(32L, 4L));
  EXPECT_EQ(read(R"("model_type": "qwen3")").head_dim, 128);
  EXPECT_EQ(read(R"("model_type": "mistral")").window, 4096);
  EXPECT_EQ(read(R"("model_type": "mistral", "sliding_window": null)").window, 0);
  EXPECT_EQ(read(R"("model_type": "qwen2", "sliding_window": 64, "use_sliding_window": false)").window, 0);
  EXPECT_THAT(
      read(R"("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 1)").full_attention_layers,
      ElementsAre(0));
  EXPECT_EQ(models::find_architecture(saved("\xef\xbb\xbf" + small_config("").dump(2) + "\r\n") / "config.json").hidden,
            128);

  const Architecture nested = models::find_architecture(saved(
      R"({"model_type": "llava", "tie_word_embeddings": true, "text_config": {"model_type": "llama", "vocab_size": 32064}})"));
  EXPECT_EQ(std::tuple(nested.vocabulary, nested.intermediate, nested.tied_embeddings), std::tuple(32064, 11008, true));
}

TEST(ModelConfigs, ScaleRopeAsTransformersDoes) {
  const std::vector<double> llama = models::find_architecture("Llama-3.2-1B").rotation.stretch;
  EXPECT_EQ(llama[14], 1);
  EXPECT_NEAR(llama[16], 3.2923, 1e-4);
  EXPECT_EQ(llama[18], 32);
  const models::Rotation yarn = read(R"("rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4,
      "original_max_position_embeddings": 32768})")
                                    .rotation;
  EXPECT_NEAR(yarn.stretch[7], 1 / 0.7, 1e-9);
  EXPECT_NEAR(yarn.gain, 1.13863, 1e-5);
}

TEST(ModelConfigs, AreRefusedWithTheCause) {
  for (const auto& [members, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"("model_type": "mamba")", R"('model_type' must be one of llama)"},
           {R"("hidden_size": null)", "'hidden_size' is missing"},
           {R"("hidden_size": "128")", R"('hidden_size' must be a whole number from 1 to 65536, not "128")"},
           {R"("num_hidden_layers": 1e30)", "'num_hidden_layers' must be a whole number from 1 to 1024"},
           {R"("num_key_value_heads": 3)", "is no multiple of 'num_key_value_heads', 3"},
           {R"("head_dim": 7)", "cannot turn 7"},
           {R"("hidden_act": "relu2")", "'hidden_act' must be silu"},
           {R"("rope_scaling": {"type": "longrope", "short_factor": [1]})", "'short_factor' must have 16 entries"},
           {R"("model_type": "mixtral", "num_experts_per_tok": 9)", "from 1 to 8, not 9"}})
    EXPECT_THAT(error_of([&, &members = members] { read(members); }),
                AllOf(HasSubstr("config.json"), HasSubstr(cause)));
  EXPECT_THAT(error_of([] { models::find_architecture(saved("{,")); }), HasSubstr("line 1, column 2"));
  EXPECT_THAT(error_of([] { models::find_architecture(saved(std::string(100000, '['))); }), HasSubstr("nests deeper"));
  EXPECT_THAT(error_of([] { models::find_architecture("llama-9"); }), HasSubstr("llama-3-8b"));
}

TEST(SyntheticWeights, AreStoredAsTheExporterStoresThem) {
  using enum models::WeightFormat;
  const auto stored = [](const std::function<void(Architecture&)>& change) {
    Architecture architecture = read("");
    change(architecture);
    return nodes_of(architecture);
  };
  const auto has = [](const std::string& down, const std::string& head) {
    return AllOf(Contains(HasSubstr(down)), Contains(HasSubstr(head)));
  };
  EXPECT_THAT(stored([](auto& a) { a.symmetric = true, a.group = 32; }), has("i4 128x256 group=32", "u8 100x128"));
  EXPECT_THAT(stored([](auto& a) { a.all_layers = true, a.group = -1; }), has("u4 128x256 group=256", "u4 100x128"));
  EXPECT_THAT(stored([](auto& a) { a.weight_format = nf4; }), has("nf4 128x256 group=128", "u8 100x128"));
  EXPECT_THAT(stored([](auto& a) { a.weight_format = int8, a.symmetric = true; }), has("i8 128x256", "i8 100x128"));
  EXPECT_THAT(stored([](auto& a) { a.weight_format = f16; }), has("f16 128x256", "f16 100x128"));
  EXPECT_THAT(stored([](auto& a) { a.ratio = 0.5; }), has("u4 256x128", "u8 256x128"));
}

TEST(SyntheticWeights, DoNotRepeatFromPieceToPiece) {
  Architecture architecture = read(R"("vocab_size": 20000, "tie_word_embeddings": true)");
  for (const auto format : {models::WeightFormat::int8, models::WeightFormat::f16}) {
    architecture.weight_format = format;
    const std::string bin = read_file(models::write_synthetic(architecture, scratch_folder()) / "openvino_model.bin");
    EXPECT_EQ(bin.rfind(bin.substr(4096, 32)), 4096U);
    EXPECT_EQ(bin.find(std::string(64, '\0')), std::string::npos);
  }
}

TEST(SyntheticModels, TakeTheKernelsOfTheExportsOfTheirConfigs) {
  const char* exports = std::getenv("NIBBLE_TEST_EXPORTS");
  for (const std::string name : {"llama-asym", "llama-sym", "qwen2-asym", "qwen3-asym", "mistral-asym", "phi3-asym",
                                 "phi3_longrope-asym", "mixtral-asym", "qwen3_moe-asym", "2025/phi3-asym"}) {
    if (exports == nullptr || !exists(fs::path(exports) / name)) continue;
    Architecture architecture = models::find_architecture(fs::path(exports) / name);
    architecture.symmetric = name.ends_with("-sym");
    EXPECT_THAT(nodes_of(architecture), testing::UnorderedElementsAreArray(nodes_of(fs::path(exports) / name))) << name;
  }
  const std::vector<std::string> mixed = nodes_of(read(R"("model_type": "qwen3_moe", "mlp_only_layers": [0],
      "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128)"));
  EXPECT_THAT(mixed, Contains(HasSubstr("expert_routing")).Times(1));
}

TEST(SyntheticModels, AreRefusedBeforeTheirWeightsAreWritten) {
  const fs::path folder = scratch_folder();
  const auto refusal = [&](const std::string& members, const std::string& options) {
    return nibble(fmt::format("bench --synthetic {} {} {}", quoted(saved(small_config(members).dump())), quoted(folder),
                              options))
        .err;
  };
  EXPECT_THAT(refusal(R"("hidden_size": 192)", ""), HasSubstr("give --group-size 64"));
  EXPECT_THAT(refusal("", "--weight-format int8 --group-size 32"), HasSubstr("for int4, nf4 and mxfp4"));
  EXPECT_THAT(refusal(R"("model_type": "mixtral", "num_local_experts": 4096, "intermediate_size": 262144,
      "hidden_size": 4096)",
                      ""),
              HasSubstr("the weights take"));
  EXPECT_TRUE(fs::is_empty(folder));
}

}  // namespace
}  // namespace nibble::test
