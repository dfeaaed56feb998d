// Written against release 0.1.0 (commit 1ee4476), and never edited to follow a change: see README.md.
#include <nibble/nibble.hpp>
#include <set>

#include "fixtures.hpp"

namespace released {
namespace {

using nibble::NodeReport;

std::vector<NodeReport> choices(const fs::path& cache, std::int64_t tokens) {
  const nibble::Options options{.precision = nibble::Precision::automatic, .cache_dir = cache};
  return nibble::Core()
      .explain(language_model(), "tests/released/device.json", options,
               {{"input_ids", {1, tokens}}, {"position_ids", {1, tokens}}})
      .nodes;
}

/// The key under which release 0.1.0 filed a product.
std::string key_of(const NodeReport& node, const std::string& matrix, std::int64_t rows) {
  const auto mentions = [&](const char* word) { return node.details.find(word) != std::string::npos; };
  return "fully_connected " + matrix + " " + node.weights_layout +
         " rows=" + (rows > 8 ? "many" : std::to_string(rows)) + (mentions("RMSNorm") ? " norm" : "") +
         (matrix.starts_with("u4 768x") ? " gated" : "");
}

std::string knobs_of(const Json& entry) {
  std::string text;
  for (const auto& [name, value] : entry.at("knobs").items())
    text += (text.empty() ? "" : " ") + name + "=" + value.dump();
  return text;
}

TEST(ReleasedTuning, AFileOfFormatOneTakesEffect) {
  const fs::path cache = new_folder();
  const std::string text = text_of("tests/released/tuning.json");
  write(cache / "tuning/Released CPU on PoCL.json", text);
  const Json stored = Json::parse(text);

  std::set<std::string> matrices;
  int changes = 0;
  for (const std::int64_t tokens : {1, 4, 256}) {
    const std::vector<NodeReport> tuned = choices(cache, tokens);
    const std::vector<NodeReport> untuned = choices(new_folder(), tokens);
    ASSERT_EQ(tuned.size(), untuned.size());
    for (std::size_t i = 0; i < tuned.size(); ++i) {
      const NodeReport& node = tuned[i];
      SCOPED_TRACE(node.name + " for " + std::to_string(tokens));
      if (node.primitive == "cached_attention") {
        const std::string key =
            std::string("attention heads=4/2 dim=64 cache=f16 queries=") + (tokens == 1 ? "1" : "many");
        EXPECT_EQ(node.kernel, stored.at("kernels").at(key).at("name").get<std::string>());
        EXPECT_THAT(node.candidates.at(1).rejected, testing::HasSubstr("tuned"));
      } else if (node.primitive == "fully_connected" &&
                 stored.at("layouts").contains(node.details.substr(0, node.details.find(',')))) {
        const std::string matrix = node.details.substr(0, node.details.find(','));
        matrices.insert(matrix);
        EXPECT_EQ(node.weights_layout, stored.at("layouts").at(matrix).get<std::string>());
        const Json& entry =
            stored.at("kernels").at(key_of(node, matrix, nibble::element_count(node.shape) / node.shape.back()));
        EXPECT_EQ(node.kernel, entry.at("name").get<std::string>());
        EXPECT_EQ(node.knobs, knobs_of(entry));
        changes += node.weights_layout != untuned[i].weights_layout || node.knobs != untuned[i].knobs ? 1 : 0;
      }
    }
  }
  EXPECT_EQ(matrices.size(), stored.at("layouts").size());
  EXPECT_GT(changes, 0);
}

}  // namespace
}  // namespace released
