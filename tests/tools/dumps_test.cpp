#include <nlohmann/json.hpp>

#include "tests/support/language_model.hpp"
#include "tests/support/support.hpp"
#include "tools/bench/timings.hpp"

namespace nibble::test {
namespace {

using Json = nlohmann::json;
using models::Architecture;
using testing::Contains;
using testing::Not;

const std::string h200 = "tools/devices/nvidia-h200.json";

fs::path tiny_with(const std::function<void(Architecture&)>& change, const std::string& preset = "qwen2-tiny") {
  Architecture architecture = models::find_architecture(preset);
  change(architecture);
  return models::write_synthetic(architecture, scratch_folder());
}

std::vector<std::string> launches_of(const std::vector<NodeReport>& nodes) {
  std::vector<std::string> lines;
  for (const NodeReport& node : nodes) {
    lines.push_back(fmt::format("{} {} {} {} {}", node.name, node.kernel, node.knobs, node.launches,
                                testing::PrintToString(node.sources)));
  }
  return lines;
}

/// Each as "what: why: remedy".
std::vector<std::string> slow_paths(const fs::path& model, const Options& options = {}, std::int64_t tokens = 1,
                                    const std::string& device = h200) {
  std::vector<std::string> lines;
  for (const SlowPath& path : Core().explain_step(model, {tokens}, device, options).summary.slow_paths)
    lines.push_back(fmt::format("{}: {}: {}", path.what, path.why, path.remedy));
  return lines;
}

TEST(Explain, ForeseesTheLaunchesAndBytesOfARealRun) {
  const fs::path unmasked = write_language_model([](auto& m) { return m.layer(m.embedded, {}); });
  for (const fs::path& path : {tiny_model(), tiny_with([](auto&) {}, "qwen3-moe-tiny"), unmasked}) {
    Generator generator(Core().compile_model(path));
    for (const ExplainedStep step : {ExplainedStep{11, 0}, {1, 11}}) {
      generator.reset();
      generator.generate(Integers(11, 3), {step.past > 0 ? 2 : 1});
      const Explanation explained = Core().explain_step(path, step);
      EXPECT_EQ(launches_of(explained.nodes), launches_of(generator.request().get_selection().nodes));
      const std::vector<ProfilingInfo> ran = generator.request().get_profiling_info();
      EXPECT_TRUE(std::ranges::equal(explained.nodes, ran, {}, &NodeReport::launches, &ProfilingInfo::launches));
      EXPECT_TRUE(std::ranges::equal(explained.nodes, ran, {}, &NodeReport::bytes, &ProfilingInfo::bytes));
    }
  }
}

TEST(Explain, TakesALanguageModelsOtherShapesFromItsTokens) {
  InferRequest request = Core().compile_model(tiny_model()).create_infer_request();
  step(request, integers({1, 1}, {5}), 0);
  EXPECT_EQ(launches_of(Core().explain(tiny_model(), "", {}, {{"input_ids", {1, 1}}}).nodes),
            launches_of(request.get_selection().nodes));
  EXPECT_THAT(Core().explain(tiny_model()).to_summary(), HasSubstr("their shapes are not known"));
}

TEST(Explain, FoldsADeepModelOntoOneScreen) {
  const std::string model = quoted(tiny_with([](auto& a) { a.layers = 12; })) + " -d " + h200;
  const std::string text = nibble("explain " + model).out;
  EXPECT_THAT(text, AllOf(HasSubstr("decoding one token after 512"), HasSubstr("Nothing is off the tuned path"),
                          testing::ContainsRegex("12 .* decoder_persistent_mma +layers.\\*.attention")));
  EXPECT_LE(std::ranges::count(text, '\n'), 24);
  EXPECT_THAT(nibble("explain --all --prefill 40 " + model).out, HasSubstr("layers.11.attention"));

  const Json json = Json::parse(nibble("explain --decode --json " + model).out);
  std::int64_t launches = 0;
  for (const Json& node : json.at("inferences").at(0).at("nodes")) launches += node.at("launches").get<std::int64_t>();
  EXPECT_EQ(json.at("summary").at("launches"), launches);
  // Keys and values of two heads, each of 64 halves and a scale.
  EXPECT_EQ(json.at("summary").at("kv_bytes_per_token"), 12 * 2 * 2 * (128 + 4));
}

TEST(Explain, NamesTheExportOptionThatWouldHelp) {
  using enum models::WeightFormat;
  const auto advises = [](const std::string& cause, const std::string& remedy) {
    return Contains(AllOf(HasSubstr(cause), testing::EndsWith(remedy)));
  };
  const std::string int4_export = "export with --weight-format int4 --group-size 128";
  EXPECT_THAT(slow_paths(tiny_with([](auto& a) { a.weight_format = nf4; })), advises("not nf4", int4_export));
  EXPECT_THAT(slow_paths(tiny_with([](auto& a) { a.group = 8; }), {}, 64), advises("group size 8", int4_export));
  EXPECT_THAT(slow_paths(tiny_with([](auto& a) { a.group = 8, a.intermediate = 192; })),
              advises("", "--group-size 64"));
  EXPECT_THAT(slow_paths(tiny_with([](auto& a) { a.ratio = 0.5; })), advises("differ in type", "--ratio 1.0"));
  EXPECT_THAT(slow_paths(tiny_with([](auto& a) { a.head_dim = 20, a.heads = 32; })), advises("heads of 20", ": "));
  EXPECT_THAT(slow_paths(tiny_model(), exact()), AllOf(advises("the precision is f32", "run without --precision f32"),
                                                       Not(Contains(HasSubstr("export")))));
  EXPECT_THAT(slow_paths(tiny_model(), unfused()), advises("nothing is fused", "--no-fusion"));
  EXPECT_THAT(slow_paths(tiny_model(), {}, 512), testing::IsEmpty());
  EXPECT_THAT(slow_paths(tiny_model(), {}, 1, "tools/devices/intel-arc-a770.json"), testing::IsEmpty());
}

TEST(Explain, RefusesAStepOfAnotherKindOfModel) {
  const fs::path path =
      write_model([](IrBuilder& ir) { return std::vector{ir.op("Negative", {ir.parameter("x", f32, "3")})}; });
  EXPECT_THAT(nibble("explain --decode " + quoted(path)).err, HasSubstr("only a stateful language model"));
  EXPECT_THAT(nibble("explain " + quoted(path)).out, HasSubstr("1 node in 1 launch"));
  EXPECT_EQ(nibble("explain --decode --prefill 4 " + quoted(tiny_model())).status, 2);
}

TEST(DumpedSources, AndNodesNameEachOther) {
  for (const std::string& device : {h200, std::string("tools/devices/intel-arc-a770.json")}) {
    Options options;
    options.dump_dir = scratch_folder();
    for (const NodeReport& node : Core().explain_step(tiny_model(), {}, device, options).nodes) {
      EXPECT_FALSE(node.sources.empty()) << node.name;
      for (const std::string& name : node.sources) {
        const std::string stem = options.dump_dir / "kernels" / name;
        const std::string source = read_file(stem + ".cl");
        EXPECT_THAT(source, HasSubstr("// Used by \"" + node.name + "\"\n"));
        EXPECT_THAT(source, testing::StartsWith("// Build options: " + read_file(stem + ".options")));
      }
    }
  }
}

TEST(DumpedSources, KeepANameInsideItsComment) {
  Options options;
  options.dump_dir = scratch_folder();
  const fs::path path = write_model([](IrBuilder& ir) {
    return std::vector{ir.named(ir.op("Negative", {ir.parameter("x", f32, "3")}), "a\n#error \\")};
  });
  const std::string name = Core().explain(path, h200, options).nodes.at(0).sources.at(0);
  EXPECT_THAT(read_file(options.dump_dir / "kernels" / (name + ".cl")),
              HasSubstr("// Used by \"a\\x0a#error \\x5c\"\n"));
}

TEST(Timings, WinOnlyBeyondTheNoise) {
  const bench::Timings steady{{100, 101, 99, 100, 100}};
  EXPECT_EQ(steady.median(), 100);
  EXPECT_EQ((bench::Timings{{1, 2, 3, 4, 50}}.spread()), 2);
  EXPECT_TRUE((bench::Timings{{90, 91, 89, 90, 140}}.beat(steady)));
  EXPECT_FALSE((bench::Timings{{99, 99, 99, 99, 99}}.beat(steady)));
  EXPECT_FALSE((bench::Timings{{70, 80, 90, 99, 120}}.beat(steady)));
}

}  // namespace
}  // namespace nibble::test
