#include "tests/support/lean_layers.hpp"

#include <fmt/format.h>

namespace nibble::test {

void expect_lean_layers(const fs::path& folder) {
  Options separate;
  separate.force_kernel = {"decoder_separate"};
  const Explanation explanation = Core().explain_step(folder, {}, "tools/devices/nvidia-h200.json", separate);
  EXPECT_FALSE(explanation.summary.has_loops);
  EXPECT_EQ(explanation.batching, "Requests share steps");
  // From each node that starts to read a layer's state to the next. The head stands in for a last layer's first
  // product, and what follows it is no layer's.
  const auto head = std::ranges::find(explanation.nodes.rbegin(), explanation.nodes.rend(), "fully_connected",
                                      &NodeReport::primitive);
  std::vector<std::int64_t> launches;
  std::vector<bool> in_layers;
  for (const NodeReport& node : std::span(explanation.nodes.begin(), head.base())) {
    const bool starts = node.primitive == "short_convolution" || node.primitive == "cached_attention";
    if (starts) launches.push_back(0);
    in_layers.push_back(starts || std::ranges::any_of(node.inputs, [&](std::size_t i) { return in_layers.at(i); }));
    if (in_layers.back()) launches.back() += node.launches;
  }
  EXPECT_THAT(launches, AllOf(testing::SizeIs(testing::Ge(3)), testing::Each(testing::Le(12))));
  std::uintmax_t file_bytes = 0;
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    if (file.path().extension() == ".bin" && !file.path().filename().string().starts_with("openvino_vision"))
      file_bytes += file.file_size();
  }
  EXPECT_LE(10 * explanation.summary.weight_bytes, 13 * file_bytes);
  fmt::print("launches a layer: {}; {:.2f} times the file\n", fmt::join(launches, ", "),
             static_cast<double>(explanation.summary.weight_bytes) / static_cast<double>(file_bytes));
}

}  // namespace nibble::test
