#pragma once

#include <fstream>
#include <mutex>

#include "graph/exec/program.hpp"
#include "nibble/explanation.hpp"

namespace nibble::graph {

/// One line a node, for --dump-dir.
std::string to_text(const Graph& graph);

/// What was chosen for a node. `plan` is null while its shapes are not known.
NodeReport report_selection(std::string_view primitive, const Shape& shape, const selector::Selection& selection,
                            const selector::Plan* plan);
NodeReport report_node(const Node& node, const Shape& shape, const selector::Selection& selection,
                       const selector::Plan* plan);

/// Explanation::batching.
std::string report_batching(const Graph& graph);

std::string to_json(const std::vector<NodeReport>& nodes);
std::string to_json_string(std::string_view text);

/// The --dump-selection file. It is valid JSON after every inference.
class SelectionDump {
 public:
  explicit SelectionDump(const std::filesystem::path& path);
  /// Takes the text that to_json gives.
  void append(std::string_view nodes);

 private:
  std::filesystem::path path_;
  std::mutex mutex_;
  std::ofstream file_;
  bool empty_ = true;
};

}  // namespace nibble::graph
