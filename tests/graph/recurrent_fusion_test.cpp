// What the passes for recurrent layers take, and what they must leave alone.
#include <fmt/format.h>

#include "base/npy.hpp"
#include "graph/primitives/loop.hpp"
#include "graph/primitives/recurrent.hpp"
#include "graph/primitives/scatter.hpp"
#include "tests/support/language_model.hpp"
#include "tests/support/lean_layers.hpp"

namespace nibble::test {
namespace {

using M = LanguageModel;

template <class P>
std::int64_t count_of(const graph::Graph& graph) {
  return std::ranges::count_if(graph.nodes(), [](const graph::Node* node) { return node->as<P>() != nullptr; });
}

fs::path written(const std::string& preset) {
  return models::write_synthetic(models::find_architecture(preset), scratch_folder());
}

struct HybridExport {
  std::string name;
  /// As measured on PoCL 3.1.
  double exact_error, default_error;
};

void PrintTo(const HybridExport& one, std::ostream* out) { *out << one.name; }

class HybridExports : public testing::TestWithParam<HybridExport> {};

TEST_P(HybridExports, MatchOpenVino) {
  const HybridExport& one = GetParam();
  const char* root = std::getenv("NIBBLE_TEST_EXPORTS");
  const fs::path path = fs::path(root != nullptr ? root : "") / (one.name + "-asym");
  if (!fs::exists(path))
    GTEST_SKIP() << "SKIPPED: there is no export of " << one.name << "; tools/get-exports makes it";
  const Integers tokens = read_npy(path / "tokens.npy").to_integers();
  const Tensor expected = read_npy(path / "logits.npy");
  const auto error_with = [&](const Options& options) {
    const std::int64_t prompt = std::ssize(tokens) - expected.get_shape()[0] + 1;
    return relative_error(bench::forced_logits(Core().compile_model(path, "", options), tokens, prompt), expected);
  };
  // Tensor cores narrow more, as in exports_test.cpp.
  constexpr double worst_on_h200 = 1.8e-3;
  const bool narrows = device_views()[0]->caps().has_mma();
  const std::array errors{error_with(exact()), error_with({})};
  EXPECT_LE(errors[0], 3 * one.exact_error);
  EXPECT_LE(errors[1], 3 * std::max(one.default_error, narrows ? worst_on_h200 : 0));
  fmt::print("{}: error {:.1e} in f32, {:.1e} by default\n", one.name, errors[0], errors[1]);
  expect_lean_layers(path);
}

INSTANTIATE_TEST_SUITE_P(, HybridExports,
                         testing::Values(HybridExport{"qwen3_next", 6.2e-6, 3.3e-5},
                                         HybridExport{"qwen3_5", 5.1e-6, 2.6e-5}, HybridExport{"lfm2", 2.9e-6, 1.1e-4}),
                         [](const auto& entry) { return entry.param.name; });

TEST(HybridModels, ShareStepsAndTakeFewLaunchesALayer) {
  models::Architecture dense = models::find_architecture("qwen3-next-tiny");
  dense.experts = 0;
  dense.delta.grouped_projections = false;
  dense.takes_positions = true;
  for (const fs::path& path : {written("qwen3-next-tiny"), models::write_synthetic(dense, scratch_folder())}) {
    EXPECT_EQ(compiled_graph(path).step_rules.cannot_share, "");
    EXPECT_EQ(compiled_graph(path, false).step_rules.cannot_cut, "");
    expect_lean_layers(path);
  }
}

TEST(HybridModels, KeepALoopThatIsNotQuiteTheDeltaRule) {
  const fs::path file = written("qwen3-next-tiny") / "openvino_model.xml";
  const std::string xml = read_file(file);
  const std::int64_t layers = count_of<graph::DeltaRule>(compiled_graph(file));
  ASSERT_GT(layers, 0);
  struct Change {
    const char *after, *from, *to;
  };
  for (const auto& [after, from, to] : {Change{"<body>", R"(type="Exp")", R"(type="Cos")"},
                                        {"<body>", R"(type="Subtract")", R"(type="Add")"},
                                        {"<port_map>", R"(axis="2")", R"(axis="2" start="-1" end="0" stride="-1")"},
                                        {"<port_map>", R"(axis="2")", R"(axis="2" end="1000")"},
                                        {"conv1d", R"(type="SoftPlus")", R"(type="Abs")"},
                                        {"conv1d", R"(type="Sigmoid")", R"(type="Tanh")"},
                                        {"conv1d", R"(type="ReduceSum")", R"(type="ReduceMean")"},
                                        {"</body>", R"(type="Swish")", R"(type="Sigmoid")"}}) {
    std::string changed = xml;
    write_file(file, changed.replace(xml.find(from, xml.find(after)), std::string_view(from).size(), to));
    const graph::Graph graph = compiled_graph(file);
    EXPECT_EQ(count_of<graph::DeltaRule>(graph), layers - 1) << to;
    EXPECT_EQ(count_of<graph::Loop>(graph), 1) << to;
  }
}

struct Spelling {
  std::int64_t kept = 3, kept_from = -3;
  const char* dilation = "1";
  bool reads_state_again = false;
};

/// LFM2's: the input and the result are gated, and the mask is multiplied into a prompt's rows.
Port gated_convolution(M& m, const Spelling& spelling) {
  const auto swapped = [&](Port rows) { return m.op("Transpose", {rows, m.ir.integers({0, 2, 1})}); };
  const Port decodes = m.real(m.op("Equal", {m.tokens, m.integer(1)}));
  const Port mask = m.real(m.unsqueeze(m.slice(m.attention_mask, m.integer(0), m.tokens, 1), {2}));
  const Port factor = m.op("Add", {m.op("Multiply", {mask, m.op("Subtract", {m.ir.scalar(1), decodes})}), decodes});
  const Port parts =
      m.ir.op("Split", {swapped(m.project(m.op("Multiply", {m.embedded, factor}), 3 * M::width)), m.integer(1)},
              {{"num_splits", "3"}}, 3);
  const Port past = m.read("window", {M::width, spelling.kept});
  const Port all = m.concat({past, m.op("Multiply", {parts, parts.next(2)})}, -1);
  const std::int64_t stop = spelling.kept_from + spelling.kept;
  m.assign("window",
           m.slice(all, m.integer(spelling.kept_from), m.integer(stop == 0 ? std::int64_t{1} << 62 : stop), 2));
  const Port sums =
      m.op("GroupConvolution", {all, m.ir.constant(Random(2).tensor(f32, {M::width, 1, 1, 3}, -0.3, 0.3))},
           {{"dilations", spelling.dilation}});
  const Port biased = m.op("Add", {sums, m.ir.constant(Random(3).tensor(f32, {1, M::width, 1}))});
  Port own = m.slice(biased, m.op("Negative", {m.tokens}), m.integer(std::int64_t{1} << 62), 2);
  if (spelling.reads_state_again) own = m.op("Add", {own, m.reduce("ReduceSum", past, {2})});
  return m.layer(swapped(m.op("Multiply", {parts.next(), own})), m.additive(m.causal()),
                 m.ir.constant(Random(4).tensor(f32, {M::width / 2})));
}

fs::path convolving(const Spelling& spelling) {
  return write_language_model([&](M& m) { return gated_convolution(m, spelling); }, false);
}

TEST(ShortConvolutions, AreFusedWithTheirGatesAndShareSteps) {
  const fs::path path = convolving({});
  const graph::Graph graph = compiled_graph(path);
  EXPECT_EQ(count_of<graph::ShortConvolution>(graph), 1);
  EXPECT_EQ(graph.step_rules.cannot_share, "");
  const Integers tokens = Random(1).tensor(i64, {6}, 0, M::vocabulary - 1).to_integers();
  const auto logits = [&](const Options& options) {
    return bench::forced_logits(Core().compile_model(path, "", options), tokens, 2);
  };
  EXPECT_LE(relative_error(logits(exact()), logits(unfused())), 2e-6);
}

TEST(ShortConvolutions, LeaveOtherUsesOfTheirStateAlone) {
  EXPECT_EQ(count_of<graph::ShortConvolution>(compiled_graph(convolving({2, -2}))), 1);
  for (const Spelling& spelling : {Spelling{3, 0}, {3, -4}, {4, -4, "2"}, {3, -3, "1", true}})
    EXPECT_EQ(count_of<graph::ShortConvolution>(compiled_graph(convolving(spelling))), 0);
}

/// Qwen3.5's interleaving of angles [3, batch, tokens, 8], with a variable to make it a model that has steps.
std::vector<Port> interleaved_angles(IrBuilder& ir) {
  const IrBuilder::Attributes variable{{"variable_id", "unused"}};
  ir.op("Assign", {ir.op("ReadValue", {ir.constant(Tensor(f32, {1}))}, variable)}, variable);
  const Port planes = ir.parameter("angles", f32, "3,?,?,8");
  const auto integer = [&](std::int64_t value) { return ir.constant(integers({}, {value})); };
  const auto reshape = [&](Port x, Port shape) { return ir.op("Reshape", {x, shape}); };
  const auto plane = [&](Port x, std::int64_t number) { return ir.op("Gather", {x, integer(number), integer(0)}); };
  const auto assigned = [&](Port x, const std::function<Port(Port)>& part, Port y) {
    const Port shape = ir.op("ShapeOf", {x});
    const Port numbers =
        ir.op("Range", {integer(0), ir.op("ReduceProd", {shape, integer(0)}), integer(1)}, {{"output_type", "i64"}});
    const Port places = reshape(part(reshape(numbers, shape)), ir.integers({-1, 1}));
    return reshape(ir.op("ScatterNDUpdate", {reshape(x, ir.integers({-1})), places, reshape(y, ir.integers({-1}))}),
                   shape);
  };
  const auto thirds = [&](std::int64_t start, std::int64_t stop) {
    return [&, start, stop](Port x) {
      return ir.op("Slice", {x, ir.integers({start}), ir.integers({stop}), ir.integers({3}), ir.integers({2})});
    };
  };
  const Port first = assigned(plane(planes, 0), thirds(1, 9), thirds(1, 9)(plane(planes, 1)));
  const Port all = assigned(
      planes, [&](Port x) { return plane(x, 0); }, first);
  return {assigned(first, thirds(2, 6), thirds(2, 6)(plane(all, 2)))};
}

TEST(MultimodalRope, TakesEachAngleFromItsPlaneWithoutAScatter) {
  const fs::path path = write_model(interleaved_angles);
  EXPECT_EQ(count_of<graph::Scatter>(compiled_graph(path)), 0);
  const Tensor planes = Random(1).tensor(f32, {3, 2, 5, 8});
  const Tensor angles = infer(path, {planes});
  ASSERT_EQ(angles.get_shape(), (Shape{2, 5, 8}));
  const std::array<std::size_t, 8> plane_of{0, 1, 2, 0, 1, 2, 0, 1};
  for (std::size_t i = 0; i < angles.get_size(); ++i)
    EXPECT_EQ(angles.get_float(i), planes.get_float(plane_of[i % 8] * angles.get_size() + i)) << i;
}

}  // namespace
}  // namespace nibble::test
