#include "graph/passes/recurrent_inputs.hpp"

#include <algorithm>
#include <numeric>

#include "graph/primitives/gather.hpp"
#include "graph/primitives/recurrent.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

constexpr std::int64_t most_state_elements = 1 << 26, most_row_elements = 1 << 18;
/// Exports take a dozen.
constexpr int most_copies = 64;

/// The parameter by which the node reorders the batch; else empty.
Value beams_of(Value reorder) {
  if (node_of<Gather>(reorder) == nullptr || reorder->as<Gather>()->batch_dims != 0) return {};
  const Value beams = reorder->inputs[1];
  return scalar_of(reorder->inputs[2]) == 0 && node_of<Parameter>(beams) != nullptr && rank_of(beams) == 1 ? beams
                                                                                                           : Value{};
}

class RowTracer {
 public:
  explicit RowTracer(SymbolicGraph& steps) : steps_(steps) {}

  /// One token's elements, each as its place in the source's row plus 1: a gather out of range gives 0.
  struct Trace {
    Value source;
    Tensor places;
  };

  std::optional<Trace> trace(Value value) {
    const std::optional<Layout> layout = layout_of(value);
    if (!layout || --copies_left_ < 0) return std::nullopt;
    if (auto copied = trace_copy(*value.node, *layout)) return copied;
    if (layout->tokens_axis != 1) return std::nullopt;
    const Tensor places(DataType::i32, layout->shape);
    std::iota(places.data<std::int32_t>(), places.data<std::int32_t>() + places.get_size(), 1);
    return Trace{value, places};
  }

 private:
  struct Layout {
    /// For a batch of one token.
    Shape shape;
    std::size_t tokens_axis;
  };

  std::optional<Layout> layout_of(Value value) const {
    const std::optional<TermList>& sizes = steps_.entry(*value.node).shape;
    if (!sizes || std::ranges::count(*sizes, steps_.tokens) != 1 || sizes->front() != steps_.batch) return std::nullopt;
    Layout layout{{1}, static_cast<std::size_t>(std::ranges::find(*sizes, steps_.tokens) - sizes->begin())};
    std::int64_t count = 1;
    for (const Term size : std::span(*sizes).subspan(1)) {
      layout.shape.push_back(size == steps_.tokens ? 1 : size->integer().value_or(0));
      if (layout.shape.back() < 1 || layout.shape.back() > most_row_elements / count) return std::nullopt;
      count *= layout.shape.back();
    }
    return value.type() == DataType::f32 ? std::optional(layout) : std::nullopt;
  }

  /// Whether the node copies every token's elements alike, so that one token shows what it does.
  bool copies_tokens_alike(const Node& node, const Layout& layout) const {
    const std::optional<Layout> from = layout_of(node.inputs[0]);
    if (!from) return false;
    if (node.as<ViewPrimitive>() != nullptr) return from->tokens_axis == 1 && layout.tokens_axis == 1;
    if (node.as<Concat>() != nullptr) return true;
    const std::vector<Operand> in = node.operands();
    if (!std::all_of(in.begin() + 1, in.end(), [](const Operand& one) { return one.integers().has_value(); }))
      return false;
    if (node.as<Gather>() != nullptr) {
      const std::size_t axis = normalise_axis(single_integer(in[2], "the axis"), std::ssize(from->shape));
      return node.as<Gather>()->batch_dims == 0 && axis != 0 && axis != from->tokens_axis;
    }
    if (node.as<SlicePrimitive>() == nullptr) return true;
    const auto cut = node.inputs[0]->shape ? node.as<SlicePrimitive>()->cut(in) : std::nullopt;
    return cut && cut->ranges[0].whole && cut->ranges[from->tokens_axis].whole;
  }

  std::optional<Trace> trace_copy(const Node& node, const Layout& layout) {
    const bool is_view = node.as<ViewPrimitive>() != nullptr;
    const bool joins = node.as<Concat>() != nullptr;
    const bool copies = is_view || joins || node.as<Transpose>() != nullptr || node.as<SlicePrimitive>() != nullptr ||
                        node.as<Gather>() != nullptr;
    if (!copies || !copies_tokens_alike(node, layout)) return std::nullopt;
    std::vector<Operand> in = node.operands();
    Trace result{{}, Tensor(DataType::i32, layout.shape)};
    for (std::size_t i = 0; i < (joins ? in.size() : 1); ++i) {
      const std::optional<Trace> part = trace(node.inputs[i]);
      if (!part || (result.source && part->source != result.source)) return std::nullopt;
      result.source = part->source;
      in[i] = {in[i].producer, DataType::i32, part->places.get_shape(), part->places};
    }
    if (is_view ? element_count(in[0].shape) != element_count(layout.shape)
                : node.primitive->output_shape(in) != layout.shape) {
      return std::nullopt;
    }
    node.primitive->evaluate(in, result.places);
    return result;
  }

  SymbolicGraph& steps_;
  int copies_left_ = most_copies;
};

}  // namespace

StateMatcher::StateMatcher(const Graph& graph, SymbolicGraph& steps) : steps_(steps) {
  std::set<const Node*> beams;
  for (Node* node : graph.nodes()) {
    if (node->as<Assign>() != nullptr) assigns_.emplace(node->as<Assign>()->variable, node);
    if (node->as<ReadValue>() != nullptr) {
      reads_.emplace(node->as<ReadValue>()->variable, node);
      beams.insert(beams_of(only_reader(node->output())).node);
    }
    if (node->as<StateSlots>() != nullptr) beams.insert(node->inputs[1].node);
  }
  beams_agree_ = beams.size() == 1;
}

std::optional<StateMatch> StateMatcher::match(Value past) const {
  const Value beams = beams_of(past);
  Node* read = node_of<ReadValue>(beams ? past->inputs[0] : past);
  if (!beams_agree_ || read == nullptr || !has_one_reader(read->output()) || !has_one_reader(past)) return std::nullopt;
  const std::size_t variable = read->as<ReadValue>()->variable;
  const Value start = read->input(0);
  if (reads_.count(variable) != 1 || assigns_.count(variable) != 1 || read->types[0] != DataType::f32 ||
      node_of<Broadcast>(start) == nullptr || scalar_of(start->inputs[0]) != 0 || rank_of(past) < 3) {
    return std::nullopt;
  }

  Node* assign = assigns_.find(variable)->second;
  StateMatch match{read, assign, past, beams, sizes(*past->shape, 1, past->shape->size()), assign->inputs[0]};
  const std::int64_t count = element_count(match.sizes);
  TermList shape = steps_.integers(match.sizes);
  shape.insert(shape.begin(), steps_.batch);
  const auto fits = [&](Value value) { return steps_.has_shape(value, shape); };
  if (count < 1 || count > most_state_elements || !fits(start) || !fits(past) || !fits(match.next) ||
      !assign->users.empty()) {
    return std::nullopt;
  }
  for (; has_one_reader(match.next); match.next = match.next->inputs[0]) {
    const bool is_idle = match.next->as<Broadcast>() != nullptr && fits(match.next) && fits(match.next->inputs[0]) &&
                         match.next->as<Broadcast>()->mode != Broadcast::Mode::mapped;
    if (match.next->as<ViewPrimitive>() == nullptr && !is_idle) return match;
  }
  return std::nullopt;
}

Value add_state_slots(Graph& graph, const StateMatch& match) {
  const StateSlots slots(match.read->as<ReadValue>()->variable, match.sizes);
  const Value value = graph.add(match.read->name, slots, {match.read->inputs[0], match.beams});
  Graph::replace(match.past, value);
  Graph::replace(match.read->output(), value);
  std::erase(graph.sinks, match.assign);
  return value;
}

std::optional<RowCopy> match_row_copy(Value value, std::int64_t count, SymbolicGraph& steps) {
  const auto trace = value ? RowTracer(steps).trace(value) : std::nullopt;
  if (!trace || std::cmp_not_equal(trace->places.get_size(), count) || rank_of(trace->source) < 2) return std::nullopt;
  RowCopy copy{trace->source, trace->places.to_integers()};
  for (std::int64_t& column : copy.columns) {
    if (--column < 0) return std::nullopt;
  }
  return copy;
}

TermList step_shape(SymbolicGraph& steps, const Shape& before, const Shape& after) {
  TermList shape = steps.integers(joined(before, after));
  shape.insert(shape.begin() + std::ssize(before), steps.tokens);
  shape.insert(shape.begin(), steps.batch);
  return shape;
}

Value only_reader(Value value) { return has_one_reader(value) ? value->readers()[0]->output() : Value{}; }

bool is_tail(Value value, std::int64_t axis) {
  if (node_of<Slice>(value) == nullptr) return false;
  const std::optional<double> given = value->input(4) ? scalar_of(value->inputs[4]) : 0;
  return scalar_of(value->inputs[2]) >= std::numeric_limits<std::int32_t>::max() && scalar_of(value->inputs[3]) == 1 &&
         (given == axis || given == axis - rank_of(value));
}

}  // namespace nibble::graph
