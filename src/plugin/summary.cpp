// The summary of an Explanation, as text and as JSON.
#include "src/plugin/summary.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.hpp"

namespace nibble {
namespace {

constexpr std::size_t line_width = 120;
constexpr std::size_t most_kinds = 20;
constexpr std::size_t most_slow_paths = 5;

/// Nodes that differ in nothing but their place in the model.
struct Kind {
  std::string name, kernel, details;
  std::int64_t nodes = 0, launches = 0;
  double bytes = 0;
};

/// An exporter's name is the module's path, and then the operation behind a slash.
std::string short_name(std::string_view name) {
  // Merged products have the name of the first.
  const bool merged = name.ends_with("/merged");
  if (name.starts_with("__module.") || merged) name = name.substr(0, name.find('/'));
  for (const std::string_view prefix : {"__module.", "model."}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  return std::string(name) + (merged ? "+" : "");
}

/// The name with a star for each number in which `other` differs, or else with a mark that there are others.
std::string common_name(const std::string& name, const std::string& other) {
  constexpr std::string_view numbers = "0123456789*";
  constexpr std::string_view mark = ", ...";
  std::string common;
  std::size_t i = 0;
  std::size_t j = 0;
  while (i < name.size() && j < other.size()) {
    const std::size_t own = std::min(name.find_first_not_of(numbers, i), name.size()) - i;
    const std::size_t theirs = std::min(other.find_first_not_of(numbers, j), other.size()) - j;
    if (own > 0 && theirs > 0) {
      common += name.compare(i, own, other, j, theirs) == 0 ? name.substr(i, own) : "*";
      i += own, j += theirs;
    } else if (name[i] == other[j]) {
      common += name[i];
      ++i, ++j;
    } else {
      break;
    }
  }
  if (j == other.size() && (i == name.size() || name.substr(i) == mark)) return common + name.substr(i);
  return name.ends_with(mark) ? name : name + std::string(mark);
}

/// What nodes must have in common, besides their kernel, to be of one kind.
enum class Likeness : std::uint8_t { details_and_shape, details, primitive };

std::string describe(const NodeReport& node, Likeness likeness) {
  if (likeness == Likeness::primitive) return node.primitive;
  // The weights' format has the sizes. The types of its tables are left out, to make room for the fusions.
  std::string text = node.details;
  if (const std::size_t tables = text.find(" scales="); tables != std::string::npos)
    text.erase(tables, text.find(',', tables) - tables);
  if (!node.weights_layout.empty()) return text;
  if (text.empty()) text = node.primitive;
  return likeness == Likeness::details ? text : text + " " + to_string(node.shape);
}

/// In the order in which they first run.
std::vector<Kind> fold(const std::vector<NodeReport>& nodes, Likeness likeness) {
  std::vector<Kind> kinds;
  std::map<std::pair<std::string, std::string>, std::size_t> places;
  for (const NodeReport& node : nodes) {
    const std::string details = describe(node, likeness);
    const auto [place, is_new] = places.try_emplace({node.kernel, details}, kinds.size());
    if (is_new) kinds.push_back({short_name(node.name), node.kernel, details});
    Kind& kind = kinds[place->second];
    kind.name = common_name(kind.name, short_name(node.name));
    ++kind.nodes;
    kind.launches += node.launches;
    kind.bytes += static_cast<double>(node.bytes);
  }
  return kinds;
}

std::vector<Kind> kinds_of(const Explanation& explanation) {
  for (const Likeness likeness : {Likeness::details_and_shape, Likeness::details}) {
    if (std::vector<Kind> kinds = fold(explanation.nodes, likeness); kinds.size() <= most_kinds) return kinds;
  }
  return fold(explanation.nodes, Likeness::primitive);
}

Kind total_of(std::span<const Kind> kinds) {
  Kind total;
  for (const Kind& kind : kinds) total.nodes += kind.nodes, total.launches += kind.launches, total.bytes += kind.bytes;
  return total;
}

std::string counted(std::int64_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

/// Its start, or its end, within `width` bytes and with whole characters.
std::string shortened(const std::string& text, std::size_t width, bool keep_end = false) {
  if (text.size() <= width) return printable(text);
  std::size_t cut = keep_end ? text.size() - width + 3 : width - 3;
  while (cut > 0 && cut < text.size() && (text[cut] & 0xc0) == 0x80) keep_end ? ++cut : --cut;
  return printable(keep_end ? "..." + text.substr(cut) : text.substr(0, cut) + "...");
}

/// Broken at spaces, with the later lines indented as far as `label` reaches.
std::string paragraph(const std::string& label, const std::string& text) {
  std::string lines = label;
  std::size_t column = label.size();
  const std::string words = shortened(text, 3 * line_width);
  for (const std::string_view word : split(words, ' ')) {
    if (column > label.size()) {
      const bool fits = column + 1 + word.size() <= line_width;
      lines += fits ? " " : "\n" + std::string(label.size(), ' ');
      column = fits ? column + 1 : label.size();
    }
    lines += word;
    column += word.size();
  }
  return lines + "\n";
}

std::string slow_paths_text(const InferenceSummary& summary) {
  const std::vector<SlowPath>& paths = summary.slow_paths;
  if (paths.empty())
    return fmt::format("Nothing is off the tuned path{}.\n",
                       summary.unplanned_nodes > 0 ? ", but the shapes may yet change the kernels" : "");
  std::string text = "Off the tuned path:\n";
  for (const SlowPath& path : std::span(paths).first(std::min(paths.size(), most_slow_paths))) {
    std::string where;
    for (const std::string& node : path.nodes)
      where = where.empty() ? short_name(node) : common_name(where, short_name(node));
    if (!path.nodes.empty())
      where = fmt::format(" ({}: {})", counted(std::ssize(path.nodes), "node", "nodes"), shortened(where, 40, true));
    text += paragraph("  - ", path.what + where) + paragraph("    why: ", path.why) +
            paragraph("    fix: ", path.remedy.empty() ? "no export option changes this" : path.remedy);
  }
  if (paths.size() > most_slow_paths)
    text += fmt::format("  and {} more, which --json lists\n", paths.size() - most_slow_paths);
  return text;
}

std::string parts_text(const Explanation& explanation) {
  std::string text;
  std::int64_t first = 1;
  for (std::size_t i = 0; i < explanation.summary.parts.size(); ++i) {
    const PartSummary& part = explanation.summary.parts[i];
    const bool has_head = !explanation.batching.empty() && i + 1 == explanation.summary.parts.size();
    const std::int64_t last = first + part.layers - (has_head ? 2 : 1);
    std::vector<std::string> held;
    if (last >= first)
      held.push_back(last == first ? fmt::format("layer {}", first) : fmt::format("layers {} to {}", first, last));
    if (has_head) held.emplace_back("the head");
    std::string line = fmt::format("{} has {}, with {} of weights", part.device, join(held, " and "),
                                   size_text(static_cast<double>(part.weight_bytes)));
    if (part.kv_bytes_per_token > 0)
      line += fmt::format(" and {} of KV cache a token", size_text(static_cast<double>(part.kv_bytes_per_token)));
    const auto start = std::ranges::find(explanation.nodes, i, &NodeReport::part);
    if (i > 0 && start != explanation.nodes.end()) line += ", from " + shortened(start->name, 70, true);
    text += paragraph(i == 0 ? "Cut:     " : "         ", line);
    first += part.layers;
  }
  return text;
}

std::string kinds_text(std::vector<Kind> kinds) {
  if (kinds.size() > most_kinds) {
    std::ranges::stable_sort(kinds, std::greater{}, &Kind::bytes);
    kinds[most_kinds - 1] = total_of(std::span(kinds).subspan(most_kinds - 1));
    kinds[most_kinds - 1].name = "the others";
    kinds.resize(most_kinds);
  }
  std::size_t kernels = 6;
  std::size_t names = 4;
  for (const Kind& kind : kinds)
    kernels = std::max(kernels, kind.kernel.size()), names = std::clamp<std::size_t>(kind.name.size(), names, 28);
  const auto line = [&](const auto& nodes, const auto& launches, const std::string& bytes, const Kind& kind) {
    return shortened(fmt::format("{:>5} {:>8} {:>8}  {:<{}}  {:<{}}  {}", nodes, launches, bytes, kind.kernel, kernels,
                                 shortened(kind.name, names, true), names, kind.details),
                     line_width) +
           "\n";
  };
  std::string text = line("nodes", "launches", "bytes", {"name", "kernel", "what"});
  for (const Kind& kind : kinds) {
    text += kind.bytes > 0 ? line(kind.nodes, kind.launches, size_text(kind.bytes), kind)
                           : line(kind.nodes, "?", "?", kind);
  }
  if (std::ranges::any_of(kinds, [](const Kind& kind) { return kind.name.ends_with('+'); }))
    text += "+ marks a product that is merged with the others of its input.\n";
  if (std::ranges::any_of(kinds, [](const Kind& kind) { return kind.bytes > 0 && kind.launches == 0; }))
    text += "Nodes that share their launches count them once, at the last.\n";
  return text;
}

}  // namespace

std::string Explanation::to_summary() const {
  const std::vector<Kind> kinds = kinds_of(*this);
  const Kind total = total_of(kinds);
  std::string work = fmt::format("{} in {}, which read and write {}", counted(total.nodes, "node", "nodes"),
                                 counted(total.launches, "launch", "launches"), size_text(total.bytes));
  if (summary.unplanned_nodes > 0)
    work = fmt::format("{}. The launches and bytes of {} are left out, since their shapes are not known: give --shape",
                       counted(total.nodes, "node", "nodes"), summary.unplanned_nodes);
  if (summary.has_loops) work += ". A loop's body counts once";
  std::string memory = size_text(static_cast<double>(summary.weight_bytes)) + " of weights";
  if (summary.kv_bytes_per_token > 0)
    memory += fmt::format(", {} of KV cache a token", size_text(static_cast<double>(summary.kv_bytes_per_token)));
  if (summary.working_bytes > 0)
    memory +=
        fmt::format(", and at least {} of working buffers", size_text(static_cast<double>(summary.working_bytes)));
  return paragraph("Device:  ", fmt::format("{}, {} tier", device, summary.tier)) +
         paragraph("For:     ", summary.inference) + paragraph("Work:    ", work) + paragraph("Memory:  ", memory) +
         parts_text(*this) + (batching.empty() ? "" : paragraph("Engine:  ", batching)) + "\n" +
         slow_paths_text(summary) + "\n" + kinds_text(kinds);
}

std::string summary_json(const Explanation& explanation) {
  using Json = nlohmann::ordered_json;
  const auto whole = [](double bytes) { return static_cast<std::int64_t>(std::min(bytes, 0x1p62)); };
  const InferenceSummary& summary = explanation.summary;
  const std::vector<Kind> kinds = fold(explanation.nodes, Likeness::details_and_shape);
  Json json{{"device", explanation.device},
            {"tier", summary.tier},
            {"inference", summary.inference},
            {"launches", total_of(kinds).launches},
            {"bytes", whole(total_of(kinds).bytes)},
            {"unplanned_nodes", summary.unplanned_nodes},
            {"has_loops", summary.has_loops},
            {"weight_bytes", summary.weight_bytes},
            {"kv_bytes_per_token", summary.kv_bytes_per_token},
            {"working_bytes", summary.working_bytes},
            {"off_tuned_path", Json::array()},
            {"kinds", Json::array()},
            {"parts", Json::array()}};
  for (const PartSummary& part : summary.parts)
    json["parts"].push_back({{"device", part.device},
                             {"name", part.name},
                             {"tier", part.tier},
                             {"layers", part.layers},
                             {"weight_bytes", part.weight_bytes},
                             {"kv_bytes_per_token", part.kv_bytes_per_token}});
  for (const SlowPath& path : summary.slow_paths)
    json["off_tuned_path"].push_back({{"what", path.what},
                                      {"why", path.why},
                                      {"fix", path.remedy.empty() ? Json() : Json(path.remedy)},
                                      {"nodes", path.nodes}});
  for (const Kind& kind : kinds)
    json["kinds"].push_back({{"name", kind.name},
                             {"kernel", kind.kernel},
                             {"details", kind.details},
                             {"nodes", kind.nodes},
                             {"launches", kind.launches},
                             {"bytes", whole(kind.bytes)}});
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace nibble
