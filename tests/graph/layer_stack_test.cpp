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
Integers stack_sizes(const std::vector<NodeReport>& nodes) {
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
  EXPECT_THAT(stack_sizes(nodes), testing::IsEmpty());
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

TEST(LayerStacks, OneLaunchServesUpTo32Layers) {
  EXPECT_THAT(stack_sizes(on_h200(tiny_model())), ElementsAre(10));
  EXPECT_THAT(stack_sizes(on_h200(model_with([](auto& a) { a.layers = 35; }))), ElementsAre(90, 85));
}

TEST(LayerStacks, EachNodeSaysWhyItRunsAlone) {
  EXPECT_THAT(reason_against(on_h200(tiny_model(), {}, 2)), HasSubstr("2 rows"));
  EXPECT_THAT(reason_against(on_h200(tiny_model(), exact())), HasSubstr("the precision is f32"));
  EXPECT_THAT(reason_against(on_h200(model_with([](auto& a) { a.group = 32; }))), HasSubstr("groups of 64 or 128"));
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
  EXPECT_THAT(error_of([] { on_h200(tiny_model(), forcing(persistent), 3); }), HasSubstr("3 rows"));
}

TEST(LayerStacks, ForcingWhatCannotRunIsAnError) {
  const fs::path mixture = models::write_synthetic(models::find_architecture("qwen3-moe-tiny"), scratch_folder());
  EXPECT_THAT(error_of([&] { on_h200(mixture, forcing(persistent)); }),
              HasSubstr("cannot serve the layer of 'layers.0.attention'"));
  EXPECT_THAT(error_of([&] { on_h200(mixture, forcing("layers.0.gate_proj=fc_few_rows_mma")); }),
              HasSubstr("each row has its own matrix"));
  Options plain = forcing(persistent);
  plain.fusion = false;
  EXPECT_THAT(error_of([&] { on_h200(tiny_model(), plain); }), HasSubstr("it has no fused decoder layer"));
}

TEST(LayerStacks, DecodeAsTheNodesDoAndShareTheirTimeAmongThem) {
  const fs::path path = model_with([](auto& a) { a.layers = 35, a.qk_norm = true, a.window = 120; });
  Options options;
  options.profiling = true;
  options.buffer_reuse = BufferReuse::poison;
  const Shape one{1, 1};
  if (stack_sizes(Core().explain(path, "", options, {{"input_ids", one}, {"position_ids", one}}).nodes).empty())
    GTEST_SKIP() << "SKIPPED: the device cannot run " << persistent;
  const CompiledModel model = Core().compile_model(path, "", options);
  const Integers tokens = bench::random_tokens(model, 300);
  InferRequest request = model.create_infer_request();
  const Tensor logits = bench::forced_logits(request, tokens, 1, 1);
  EXPECT_LE(relative_error(logits, bench::forced_logits(Core().compile_model(path, "", exact()), tokens, 1)), 3e-3);

  double end = 0;
  for (const ProfilingInfo& node : request.get_profiling_info()) {
    if (node.kernel != persistent) continue;
    EXPECT_GT(node.duration_us, 0) << node.node_name;
    EXPECT_GE(node.start_us, end - 1e-3) << node.node_name;
    end = node.start_us + node.duration_us;
  }
  EXPECT_GT(end, 0);
}

}  // namespace
}  // namespace nibble::test
