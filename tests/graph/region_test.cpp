#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

const std::string persistent = "decoder_persistent_mma";

std::vector<NodeReport> on_h200(const fs::path& model, const Options& options = {}, std::int64_t tokens = 1) {
  const Shape shape{1, tokens};
  return Core()
      .explain(model, "tools/devices/nvidia-h200.json", options, {{"input_ids", shape}, {"position_ids", shape}})
      .nodes;
}

/// For each launch of the persistent kernel, how many nodes it serves.
Integers region_sizes(const std::vector<NodeReport>& nodes) {
  Integers sizes;
  std::int64_t count = 0;
  for (const NodeReport& node : nodes) {
    if (node.kernel != persistent) continue;
    ++count;
    if (node.launches > 0) sizes.push_back(std::exchange(count, 0));
  }
  return sizes;
}

std::string reason_against(const std::vector<NodeReport>& nodes) {
  const NodeReport& node = *std::ranges::find(nodes, "layers.1.o_proj", &NodeReport::name);
  EXPECT_THAT(region_sizes(nodes), testing::IsEmpty());
  return std::ranges::find(node.candidates, persistent, &CandidateReport::kernel)->rejected;
}

Options forcing(const std::string& kernel) {
  Options options;
  options.force_kernel = {kernel};
  return options;
}

fs::path model_with(const std::function<void(models::Architecture&)>& change) {
  models::Architecture architecture = models::find_architecture("qwen2-tiny");
  change(architecture);
  return models::write_synthetic(architecture, scratch_folder());
}

/// Four layers with 4- and 8-bit weights mixed, and a window on every other.
void mix(models::Architecture& a) {
  a.layers = 4, a.qk_norm = true, a.window = 120, a.full_attention_layers = {1, 3}, a.ratio = 0.5, a.group = 32;
}

/// All experts are chosen, so that no near tie can change the result.
void add_experts(models::Architecture& a) {
  a.layers = 3, a.dense_layers = {0}, a.dense_intermediate = a.intermediate, a.experts = a.experts_per_token = 6;
}

TEST(Regions, OneLaunchServesAllLayersOfAnyFormat) {
  EXPECT_THAT(region_sizes(on_h200(tiny_model())), ElementsAre(10));
  EXPECT_THAT(region_sizes(on_h200(tiny_model(), {}, 8)), ElementsAre(10));
  EXPECT_THAT(region_sizes(on_h200(model_with([](auto& a) { a.layers = 35; }))), ElementsAre(175));
  using Format = models::WeightFormat;
  for (const Format format : {Format::int8, Format::nf4, Format::f16}) {
    const fs::path model =
        model_with([&](auto& a) { a.weight_format = format, a.group = format == Format::nf4 ? 64 : -1; });
    EXPECT_THAT(region_sizes(on_h200(model)), ElementsAre(10));
  }
  EXPECT_THAT(region_sizes(on_h200(model_with(mix))), ElementsAre(testing::Gt(4 * 5)));
  EXPECT_THAT(region_sizes(on_h200(model_with(add_experts))), ElementsAre(5 + 2 * 8));
}

TEST(Regions, LeaveRowsThatShareLargeExpertsToTheGroupedGemm) {
  const fs::path model = model_with([](auto& a) {
    a.experts = a.experts_per_token = 2, a.intermediate = 2560, a.weight_format = models::WeightFormat::f32;
  });
  EXPECT_THAT(region_sizes(on_h200(model, {}, 4)), ElementsAre(2 * 8));
  // Seven of the eight rows read both experts again, each of three matrices of 256 x 2560.
  EXPECT_THAT(reason_against(on_h200(model, {}, 8)), HasSubstr("110 MB of a layer's experts more than once"));
}

TEST(Regions, NeedNoBulkCopies) {
  Options ampere;
  ampere.device_caps = R"({"ptx": 86, "wgmma": false, "bulk_local_memory": 0})";
  EXPECT_THAT(region_sizes(on_h200(tiny_model(), ampere)), ElementsAre(10));
  ampere.device_caps = R"({"ptx": 86, "wgmma": false, "bulk_local_memory": 0, "extended_local_memory": 0})";
  EXPECT_THAT(reason_against(on_h200(tiny_model(), ampere)), HasSubstr("96 KiB"));
}

TEST(Regions, EachNodeSaysWhyItRunsAlone) {
  EXPECT_THAT(reason_against(on_h200(tiny_model(), {}, 9)), HasSubstr("9 rows"));
  EXPECT_THAT(reason_against(on_h200(tiny_model(), exact())), HasSubstr("the precision is f32"));
  EXPECT_THAT(reason_against(on_h200(model_with([](auto& a) { a.group = 8; }))),
              HasSubstr("'layers.0.q_proj/merged' cannot be a stage: the group size 8"));
  for (const std::string kernel : {"decoder_separate", "fc_tiled_mma", "attention_ref"}) {
    EXPECT_EQ(reason_against(on_h200(tiny_model(), forcing(kernel))), kernel + " is forced");
  }
  for (const std::string kernel : {"decoder_separate", "fc_gemv_mma"}) {
    EXPECT_EQ(reason_against(on_h200(tiny_model(), forcing("layers.0.down_proj=" + kernel))), kernel + " is forced");
  }
  Options dumping;
  dumping.dump_dir = scratch_folder();
  dumping.dump_tensors = {"0.gate"};
  EXPECT_THAT(reason_against(on_h200(tiny_model(), dumping)), HasSubstr("'layers.0.gate_proj' is dumped"));
  EXPECT_THAT(error_of([] { on_h200(tiny_model(), forcing(persistent), 30); }), HasSubstr("30 rows"));
}

TEST(Regions, ForcingWhatCannotRunIsAnError) {
  const fs::path mixture = models::write_synthetic(models::find_architecture("qwen3-moe-tiny"), scratch_folder());
  EXPECT_THAT(error_of([&] { on_h200(mixture, forcing("layers.0.gate_proj=fc_few_rows_mma")); }),
              HasSubstr("each row has its own matrix"));
  Options plain = forcing(persistent);
  plain.fusion = false;
  EXPECT_THAT(error_of([&] { on_h200(tiny_model(), plain); }), HasSubstr("it has no fused decoder layer"));
}

void expect_decoding_as_the_nodes_do(const fs::path& path, std::int64_t chunk) {
  Options options;
  options.profiling = true;
  options.buffer_reuse = BufferReuse::poison;
  const Shape one{1, 1};
  if (region_sizes(Core().explain(path, "", options, {{"input_ids", one}, {"position_ids", one}}).nodes).empty())
    GTEST_SKIP() << "SKIPPED: the device cannot run " << persistent;
  const CompiledModel model = Core().compile_model(path, "", options);
  const Integers tokens = bench::random_tokens(model, 300);
  InferRequest request = model.create_infer_request();
  const Tensor logits = bench::forced_logits(request, tokens, 2 * chunk - 1, chunk);
  EXPECT_LE(
      relative_error(logits, bench::forced_logits(Core().compile_model(path, "", exact()), tokens, 2 * chunk - 1)),
      3e-3);

  double end = 0;
  for (const ProfilingInfo& node : request.get_profiling_info()) {
    if (node.kernel != persistent) continue;
    EXPECT_GT(node.duration_us, 0) << node.node_name;
    EXPECT_GE(node.start_us, end - 1e-3) << node.node_name;
    end = node.start_us + node.duration_us;
  }
  EXPECT_GT(end, 0);
}

TEST(Regions, DecodeAsTheNodesDoAndShareTheirTimeAmongThem) {
  expect_decoding_as_the_nodes_do(model_with([](auto& a) { a.layers = 35, a.qk_norm = true, a.window = 120; }), 1);
}

TEST(Regions, DecodeAsTheNodesDoInMixedFormatsAfterChunks) { expect_decoding_as_the_nodes_do(model_with(mix), 7); }

TEST(Regions, DecodeAsTheNodesDoWithExperts) { expect_decoding_as_the_nodes_do(model_with(add_experts), 2); }

}  // namespace
}  // namespace nibble::test
