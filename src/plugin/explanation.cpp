#include "nibble/explanation.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "graph/exec/report.hpp"
#include "src/plugin/summary.hpp"

namespace nibble {
namespace {

std::string dot_text(const std::string& text) {
  std::string result;
  for (const char c : printable(text))
    result += c == '"' || c == '\\' ? std::string{'\\', c} : c == '&' ? "&amp;" : std::string{c};
  return result;
}

std::string outline(const NodeReport& node) {
  return fmt::format("{} {}{}", node.primitive, to_string(node.shape),
                     node.details.empty() ? "" : " (" + node.details + ")");
}

}  // namespace

std::string Explanation::to_table() const {
  std::string text = fmt::format("{} nodes run kernels on {}\n", nodes.size(), printable(device));
  if (!batching.empty()) text += printable(batching) + "\n";
  for (const NodeReport& node : nodes) {
    if (!summary.parts.empty() && (&node == nodes.data() || (&node - 1)->part != node.part))
      text += fmt::format("\n== On {} ==\n", printable(summary.parts[node.part].device));
    text += fmt::format("\n{}\n  {}\n", printable(node.name), outline(node));
    for (const CandidateReport& candidate : node.candidates) {
      std::string outcome = candidate.rejected;
      if (outcome.empty()) {
        outcome = "chosen";
        for (const std::string& detail : {node.weights_layout, node.knobs})
          outcome += detail.empty() ? "" : ", " + detail;
      }
      text += fmt::format("  {} {:<22} {:<11} {}\n", candidate.rejected.empty() ? '*' : ' ', candidate.kernel,
                          candidate.priority > 0 ? fmt::format("priority {}", candidate.priority) : "refuses", outcome);
    }
    if (!node.sources.empty()) text += fmt::format("    sources: {}\n", join(node.sources));
  }
  return text;
}

std::string Explanation::to_json() const {
  return fmt::format("{{\"inferences\": [\n{}\n]{}{}}}\n", graph::to_json(nodes),
                     batching.empty() ? "" : ", \"batching\": " + graph::to_json_string(batching),
                     summary.inference.empty() ? "" : ",\n\"summary\": " + summary_json(*this));
}

std::string Explanation::to_dot() const {
  std::string text = "digraph nibble {\n  node [shape=box];\n";
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const NodeReport& node = nodes[i];
    text += fmt::format("  n{} [label=\"{}\\n{}\\n{} {}\"];\n", i, dot_text(node.name), dot_text(outline(node)),
                        node.kernel, node.weights_layout);
    for (const std::size_t input : node.inputs) text += fmt::format("  n{} -> n{};\n", input, i);
  }
  return text + "}\n";
}

}  // namespace nibble
