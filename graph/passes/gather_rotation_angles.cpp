// Multimodal RoPE has a tensor of angles [planes, batch, tokens, pairs], with a plane for time, height and width. It
// overwrites every third pair of the first plane with those of the others, and PyTorch's `x[slice] = y` is exported as
// a scatter into x's flat elements at the same slice of their numbers.
#include <algorithm>

#include "graph/analysis/text_flow.hpp"
#include "graph/passes/match.hpp"
#include "graph/passes/recurrent.hpp"
#include "graph/primitives/gather.hpp"
#include "graph/primitives/range.hpp"
#include "graph/primitives/scatter.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

constexpr std::int64_t most_pairs = 1024;
/// Exports take half of these.
constexpr int most_visits = 64;

/// A tensor [batch, tokens, pairs], in any shape, of which pair i is `columns[i]` of `angles` as [batch, tokens, planes
/// * pairs].
struct Picks {
  Value angles;
  std::vector<std::int64_t> columns;
};

bool is_assignment(const Node* node) {
  const auto* scatter = node != nullptr ? node->as<Scatter>() : nullptr;
  return scatter != nullptr && scatter->kind == Scatter::Kind::tuples && scatter->combine == nullptr && node->shape &&
         node->shape->size() == 1 && node->types[0] == DataType::f32;
}

class Follower {
 public:
  explicit Follower(SymbolicGraph& steps) : steps_(steps) {}

  std::optional<Picks> picks_of(Value value) {
    value = skip_views(value);
    if (--visits_left_ < 0) return std::nullopt;
    if (is_assignment(value.node)) return assigned(*value.node);
    if (const auto plane = plane_number(value)) return plane_of(value->inputs[0], *plane);
    if (pairs_of(value) == 0) return std::nullopt;
    if (value->as<Broadcast>() != nullptr && steps_.has_shape(value->inputs[0], steps_.shape(value)))
      return value->as<Broadcast>()->mode == Broadcast::Mode::mapped ? std::nullopt : picks_of(value->inputs[0]);
    const std::vector<std::int64_t> taken = sliced_pairs(value);
    std::optional<Picks> all = taken.empty() ? std::nullopt : picks_of(value->inputs[0]);
    if (!all || std::ssize(all->columns) != pairs_of(value->inputs[0])) return std::nullopt;
    Picks some{all->angles, {}};
    for (const std::int64_t pair : taken) some.columns.push_back(all->columns[static_cast<std::size_t>(pair)]);
    return some;
  }

 private:
  /// The last size of a tensor [leading sizes..., batch, tokens, pairs]; 0 for another.
  std::int64_t pairs_of(Value value, std::size_t leading = 0) const {
    const std::optional<TermList>& shape = steps_.entry(*value.node).shape;
    if (!shape || shape->size() != leading + 3 || (*shape)[leading] != steps_.batch ||
        (*shape)[leading + 1] != steps_.tokens) {
      return 0;
    }
    const std::int64_t pairs = shape->back()->integer().value_or(0);
    return pairs <= most_pairs ? pairs : 0;
  }

  /// Which plane it gathers from a tensor of planes.
  std::optional<std::int64_t> plane_number(Value value) const {
    if (node_of<Gather>(value) == nullptr || value->as<Gather>()->batch_dims != 0 || scalar_of(value->inputs[2]) != 0 ||
        pairs_of(value->inputs[0], 1) == 0) {
      return std::nullopt;
    }
    const auto plane = static_cast<std::int64_t>(scalar_of(value->inputs[1]).value_or(-1));
    const std::int64_t planes = steps_.shape(value->inputs[0])[0]->integer().value_or(0);
    return plane >= 0 && plane < planes ? std::optional(plane) : std::nullopt;
  }

  /// The pairs that a slice of nothing but the last axis takes.
  std::vector<std::int64_t> sliced_pairs(Value value) const {
    if (node_of<SlicePrimitive>(value) == nullptr || rank_of(value->inputs[0]) != 3) return {};
    std::vector<Operand> in = value->operands();
    in[0].shape[2] = pairs_of(value->inputs[0]);
    const auto cut = value->as<SlicePrimitive>()->cut(in);
    std::vector<std::int64_t> pairs;
    for (std::int64_t i = 0; cut && cut->ranges[0].whole && cut->ranges[1].whole && i < cut->ranges[2].count; ++i)
      pairs.push_back(cut->ranges[2].start + i * cut->ranges[2].step);
    return pairs;
  }

  /// Whether `numbers` counts the elements of `x` from 0.
  bool counts(Value numbers, Value x) const {
    const Value range = skip_views(numbers);
    return node_of<Range>(range) != nullptr && scalar_of(range->inputs[0]) == 0 && scalar_of(range->inputs[2]) == 1 &&
           bit_width(range.type()) >= 32 && steps_.entry(*x.node).shape && steps_.has_shape(range, steps_.shape(x));
  }

  std::optional<Picks> plane_of(Value planes, std::int64_t plane) {
    const Value flat = skip_views(planes);
    if (!is_assignment(flat.node)) {
      Picks picks{planes, {}};
      while (std::ssize(picks.columns) < pairs_of(planes, 1))
        picks.columns.push_back(plane * pairs_of(planes, 1) + std::ssize(picks.columns));
      return picks;
    }
    const Value places = skip_views(flat->inputs[1]);
    const Value before = skip_views(flat->inputs[0]);
    const std::optional<std::int64_t> written = plane_number(places);
    if (--visits_left_ < 0 || !written || !counts(places->inputs[0], flat) ||
        !steps_.has_shape(places->inputs[0], steps_.shape(planes)) || !steps_.has_shape(before, steps_.shape(planes))) {
      return std::nullopt;
    }
    return written == plane ? picks_of(flat->inputs[2]) : plane_of(before, plane);
  }

  std::optional<Picks> assigned(Node& scatter) {
    const Value places = skip_views(scatter.inputs[1]);
    const std::vector<std::int64_t> pairs = sliced_pairs(places);
    if (pairs.empty() || !counts(places->inputs[0], scatter.output())) return std::nullopt;
    std::optional<Picks> picks = picks_of(scatter.inputs[0]);
    const std::optional<Picks> updates = picks_of(scatter.inputs[2]);
    if (!picks || !updates || picks->angles != updates->angles || updates->columns.size() != pairs.size() ||
        std::ssize(picks->columns) != pairs_of(places->inputs[0])) {
      return std::nullopt;
    }
    for (std::size_t i = 0; i < pairs.size(); ++i)
      picks->columns[static_cast<std::size_t>(pairs[i])] = updates->columns[i];
    return picks;
  }

  SymbolicGraph& steps_;
  int visits_left_ = most_visits;
};

}  // namespace

void gather_rotation_angles(Graph& graph, const PassSettings& /*settings*/) {
  const std::vector<Node*> nodes = graph.nodes();
  if (graph.variables.empty() || std::ranges::none_of(nodes, is_assignment)) return;
  SymbolicGraph steps(graph, find_input(graph, "attention_mask"));
  std::vector<std::pair<Node*, Picks>> found;
  for (Node* node : nodes) {
    if (node->as<Reshape>() == nullptr || !is_assignment(node->inputs[0].node)) continue;
    const std::optional<Picks> picks = Follower(steps).picks_of(node->output());
    if (picks &&
        steps.has_shape(node->output(), {steps.batch, steps.tokens, steps.terms.integer(std::ssize(picks->columns))}))
      found.emplace_back(node, *picks);
  }
  for (const auto& [node, picks] : found) {
    const Value by_token =
        graph.add(node->name + "/by_token", Transpose(), {picks.angles, graph.integers({1, 2, 0, 3})});
    const Value rows = graph.add(node->name + "/joined", Reshape(true), {by_token, graph.integers({0, 0, -1})});
    Graph::replace(node->output(),
                   graph.add(node->name, Gather(), {rows, graph.integers(picks.columns), graph.integers({2})}));
  }
}

}  // namespace nibble::graph
