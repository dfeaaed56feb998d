#include "graph/primitives/rotation_tables.hpp"

#include "tests/support/language_model.hpp"
#include "tools/references/rotation_problem.hpp"

namespace nibble::test {
namespace {

TEST(SmallKernels, RotationTables) {
  expect_all_kernels_right(bench::rotation_problem({i64, 37, 11, 2, 1.35F}));
  expect_all_kernels_right(bench::rotation_problem({f32, 1, 5, 1}));
}

std::int64_t fused_tables(const fs::path& path) {
  const graph::Graph graph = compiled_graph(path);
  return std::ranges::count_if(graph.nodes(),
                               [](const graph::Node* node) { return node->as<graph::RotationTables>() != nullptr; });
}

TEST(RotationTables, TakeOneLaunchForAllLayers) {
  const Explanation explanation = Core().explain_step(tiny_model(), {}, "tools/devices/nvidia-h200.json");
  EXPECT_THAT(primitives_of(explanation), testing::Contains("rotation_tables").Times(1));
  // The others are the embedding, the decoder's two and the head.
  std::int64_t launches = 0;
  for (const NodeReport& node : explanation.nodes) launches += node.launches;
  EXPECT_EQ(launches, 5);
}

TEST(RotationTables, LeaveOtherFunctionsAlone) {
  const fs::path file =
      models::write_synthetic(models::find_architecture("qwen2-tiny"), scratch_folder()) / "openvino_model.xml";
  const std::string xml = read_file(file);
  ASSERT_EQ(fused_tables(file), 1);
  for (const auto& [from, to] : {std::pair{R"(type="Sin")", R"(type="Cos")"}, {R"(type="Cos")", R"(type="Tan")"}}) {
    std::string changed = xml;
    write_file(file, changed.replace(xml.find(from), std::string_view(from).size(), to));
    EXPECT_EQ(fused_tables(file), 0) << to;
  }
}

}  // namespace
}  // namespace nibble::test
