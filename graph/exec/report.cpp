#include "graph/exec/report.hpp"

#include <nlohmann/json.hpp>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/text.hpp"
#include "graph/ocl/kernel_dump.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {
namespace {

constexpr std::string_view dump_start = "{\"inferences\": [";
constexpr std::string_view dump_end = "\n]}\n";

std::string dump(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

std::string to_text(const Graph& graph) {
  std::string text;
  for (const Node* node : graph.nodes()) {
    std::vector<std::string> inputs;
    for (const Value in : node->inputs)
      inputs.push_back(!in ? "-" : fmt::format("%{}{}", in->index, in.port > 0 ? fmt::format(":{}", in.port) : ""));
    const std::string details = node->primitive->details();
    text +=
        fmt::format("%{} = {}({}){} -> {} {} {}{}{}\n", node->index, node->primitive->name(), join(inputs),
                    details.empty() ? "" : " {" + details + "}", to_string(node->types[0]),
                    node->shape ? to_string(*node->shape) : "[...]", dump(node->name),
                    node->computed ? "" : " (shape only)", node->part > 0 ? fmt::format(" (part {})", node->part) : "");
  }
  return text;
}

NodeReport report_selection(std::string_view primitive, const Shape& shape, const selector::Selection& selection,
                            const selector::Plan* plan) {
  NodeReport report;
  report.primitive = primitive;
  report.shape = shape;
  report.kernel = selection.winner().kernel;
  if (plan != nullptr) {
    report.knobs = selector::to_string(selection.knobs());
    report.launches = std::ssize(plan->items);
    for (const selector::Item& item : plan->items) {
      const auto* launch = std::get_if<selector::Launch>(&item);
      const std::string name = launch != nullptr ? ocl::dump_name(*launch) : "";
      if (launch != nullptr && std::ranges::count(report.sources, name) == 0) report.sources.push_back(name);
    }
  }
  for (const selector::Candidate& candidate : selection.candidates) {
    report.candidates.push_back({std::string(candidate.kernel),
                                 candidate.verdict ? static_cast<int>(candidate.verdict.priority) : 0,
                                 candidate.rejected});
  }
  return report;
}

NodeReport report_node(const Node& node, const Shape& shape, const selector::Selection& selection,
                       const selector::Plan* plan) {
  NodeReport report = report_selection(node.primitive->name(), shape, selection, plan);
  report.name = node.name;
  report.part = node.part;
  std::vector<std::string> details;
  for (const Value input : node.inputs) {
    if (const auto* weights = input ? input->as<Weights>() : nullptr) {
      details.push_back(weights->format.key());
      report.weights_layout = to_string(weights->format.layout);
    }
  }
  if (const std::string own = node.primitive->details(); !own.empty()) details.push_back(own);
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (const std::string_view role = node.primitive->fused_role(i); node.inputs[i] && !role.empty())
      details.emplace_back(role);
  }
  report.details = join(details);
  return report;
}

std::string report_batching(const Graph& graph) {
  if (graph.first_position == nullptr) return {};
  const StepRules& rules = graph.step_rules;
  if (!rules.cannot_cut.empty())
    return fmt::format("Requests take turns, and each token{} takes an inference over the whole text: {}",
                       rules.cuts_up_to > 0 ? fmt::format(" after the first {}", rules.cuts_up_to) : "",
                       rules.cannot_cut);
  return rules.cannot_share.empty() ? "Requests share steps" : "Requests take turns: " + rules.cannot_share;
}

std::string to_json(const std::vector<NodeReport>& nodes) {
  using Json = nlohmann::ordered_json;
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  std::string text = "{\"nodes\": [";
  for (const NodeReport& node : nodes) {
    Json candidates = Json::array();
    for (const CandidateReport& candidate : node.candidates) {
      candidates.push_back({{"kernel", candidate.kernel},
                            {"priority", candidate.priority > 0 ? Json(candidate.priority) : Json()},
                            {"rejected", or_null(candidate.rejected)}});
    }
    text += &node == nodes.data() ? "\n" : ",\n";
    text += dump({{"name", node.name},
                  {"primitive", node.primitive},
                  {"kernel", node.kernel},
                  {"weights_layout", or_null(node.weights_layout)},
                  {"details", node.details},
                  {"shape", node.shape},
                  {"knobs", node.knobs},
                  {"launches", node.launches},
                  {"candidates", candidates},
                  {"sources", node.sources},
                  {"part", node.part}});
  }
  return text + "]}";
}

std::string to_json_string(std::string_view text) { return dump(text); }

SelectionDump::SelectionDump(const std::filesystem::path& path) : path_(path) {
  write_file(path, std::string(dump_start).append(dump_end));
  file_.open(path, std::ios::in | std::ios::out | std::ios::binary);
}

void SelectionDump::append(std::string_view nodes) {
  const std::scoped_lock lock(mutex_);
  file_.seekp(-std::ssize(dump_end), std::ios::end);
  file_ << (std::exchange(empty_, false) ? "\n" : ",\n") << nodes << dump_end << std::flush;
  if (!file_) fail("cannot append to {}", path_.string());
}

}  // namespace nibble::graph
