// Granite's exports sort the rows by expert, count each expert's, multiply each slice by a matrix of its own, and add
// the weighted results back into their tokens' rows:
//
//   order  = argsort(flatten(experts))
//   rows   = tokens[order / k]
//   rows   = concat(rows[start[e] : start[e + 1]] * W[e] for each e), for gate and up, and after the gate for down
//   result = scatter_add(zeros, order / k, rows * flatten(weights)[order])
#include "graph/passes/sorted_experts.hpp"

#include <algorithm>

#include "graph/passes/gates.hpp"
#include "graph/primitives/gather.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/scatter.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/views.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {
namespace {

using enum selector::FullyConnected::Input;

/// Looks through views, and through conversions between types that hold any row's number.
Value skip_index_changes(Value value) {
  const auto holds_indices = [](Value each) { return each.type() == DataType::i32 || each.type() == DataType::i64; };
  while (node_of<ViewPrimitive>(value) != nullptr ||
         (eltwise_of(value, "Convert") != nullptr && holds_indices(value) && holds_indices(value->inputs[0])))
    value = value->inputs[0];
  return value;
}

/// The data and the indices of a gather along the first axis.
std::pair<Value, Value> gathered(Value value) {
  if (node_of<Gather>(value) == nullptr || value->as<Gather>()->batch_dims != 0 || scalar_of(value->inputs[2]) != 0)
    return {};
  return {value->inputs[0], value->inputs[1]};
}

bool scatters_elements(Value value, std::int64_t axis, std::string_view combine) {
  if (node_of<Scatter>(value) == nullptr || rank_of(value) != 2 || scalar_of(value->input(3)) != axis) return false;
  const Scatter& scatter = *value->as<Scatter>();
  return scatter.kind == Scatter::Kind::elements && is_filled_with(value->inputs[0], 0) &&
         (scatter.combine != nullptr ? scatter.combine->name : "") == combine;
}

/// Matches one mixture from its end.
class Matcher {
 public:
  explicit Matcher(SymbolicGraph& steps) : steps_(steps) {}

  std::function<void(Graph&)> match(Value sum) {
    if (!scatters_elements(sum, 0, "Add") || sum.type() != DataType::f32 || !match_sort(sum)) return {};
    Value updates = sum->inputs[2];
    if (node_of<Broadcast>(updates) != nullptr && shaped(steps_, updates, updates->inputs[0]))
      updates = updates->inputs[0];
    for (const auto& [rows, column] : either_order(updates, "Multiply")) {
      const auto [flat, order] = gathered(skip_views(column));
      const Value weights = skip_views(flat);
      if (!is_column(column) || rank_of(flat) != 1 || skip_index_changes(order) != order_ ||
          !shaped(steps_, weights, experts_) || width_of(rows) != width_of(sum) || !match_products(rows))
        continue;
      return [name = sum->name, router = match_router(weights, experts_, steps_), added = match_additions(sum, steps_),
              gate = gate_, gate_up = Weights::stack_of(gate_up_), down = Weights::stack_of(down_), names = names_,
              gather = gather_](Graph& graph) {
        const Router routing = add_routing(graph, name, router);
        const auto multiply = [&](const std::string& own, const FullyConnected& fc, Value x, const Weights& stack) {
          return graph.add(own, fc, {x, graph.add(own + "/weights", stack, {}), {}, {}, {}, routing.experts});
        };
        const Value inner = multiply(names[0], gate, gather->inputs[0], gate_up);
        Graph::replace(added.result,
                       add_combine(graph, name, multiply(names[1], {}, inner, down), false, routing, added));
      };
    }
    return {};
  }

 private:
  /// Whether it has one element for each sorted row, as [rows, 1].
  bool is_column(Value value) const { return steps_.has_shape(value, {rows_, steps_.terms.integer(1)}); }

  /// Finds the sort from the indices of the last scatter.
  bool match_sort(Value sum) {
    const Value indices = sum->inputs[1];
    if (node_of<Broadcast>(indices) == nullptr || indices->as<Broadcast>()->mode == Broadcast::Mode::mapped)
      return false;
    token_of_row_ = skip_index_changes(indices->inputs[0]);
    const auto [order, top_k] = with_scalar(token_of_row_, "Divide");
    order_ = skip_index_changes(order);
    if (node_of<TopK>(order_) == nullptr || order_.port != 1 || rank_of(order_) != 1 || is_floating(order.type()))
      return false;
    experts_ = skip_index_changes(order_->inputs[0]);
    if (order_->as<TopK>()->largest || order_->as<TopK>()->by_position || top_k_of(experts_) == nullptr ||
        static_cast<double>(width_of(experts_)) != top_k || top_k < 1 || top_k > 256)
      return false;
    const auto& chosen = steps_.entry(*experts_.node).shape;
    if (!chosen) return false;
    tokens_ = (*chosen)[0];
    rows_ = steps_.terms.product(*chosen);
    const Term width = steps_.terms.integer(width_of(sum));
    return steps_.has_shape(order_, {rows_}) && is_column(indices->inputs[0]) &&
           steps_.has_shape(indices, {rows_, width}) && steps_.has_shape(sum, {tokens_, width});
  }

  /// Whether `value` is how many rows that expert has, of `experts` in all.
  bool is_count(Value value, std::int64_t expert, std::int64_t experts) const {
    const auto [counts, index] = gathered(skip_index_changes(value));
    if (scalar_of(index) != expert || !is_sum_over(counts, 0, false)) return false;
    const Node* convert = eltwise_of(counts->inputs[0], "Convert");
    const Value marks = convert != nullptr ? convert->inputs[0] : counts->inputs[0];
    return bit_width(counts.type()) >= 32 && scatters_elements(marks, 1, "") && is_filled_with(marks->inputs[2], 1) &&
           top_k_of(marks->inputs[1]) == experts_.node && width_of(experts_->inputs[0]) == experts &&
           steps_.has_shape(marks, {tokens_, steps_.terms.integer(experts)});
  }

  /// Whether `stop` is `start` plus that count. An empty `start` stands for 0.
  bool follows(Value stop, Value start, std::int64_t expert, std::int64_t experts) const {
    if (!start) return is_count(stop, expert, experts);
    return std::ranges::any_of(either_order(stop, "Add"), [&](const auto& terms) {
      return skip_index_changes(terms.first) == start && is_count(terms.second, expert, experts);
    });
  }

  /// The rows whose slices the parts of `joined` multiply, each by the matrix that goes into `matrices`.
  Value match_slices(Value joined, std::vector<Weights>& matrices) const {
    matrices.clear();
    if (node_of<Concat>(joined) == nullptr || rank_of(joined) != 2 || joined->as<Concat>()->axis % 2 != 0) return {};
    Value rows;
    Value start;
    for (const Value part : joined->inputs) {
      if (node_of<FullyConnected>(part) == nullptr || part->as<FullyConnected>()->activation != nullptr ||
          part->inputs[bias_input] || !has_one_reader(part))
        return {};
      const Weights& weights = *part->inputs[weights_input]->as<Weights>();
      const Node* slice = node_of<Slice>(part->inputs[x_input]);
      if (slice == nullptr || scalar_of(slice->inputs[3]) != 1 || scalar_of(slice->input(4)) != 0) return {};
      const Value stop = skip_index_changes(slice->inputs[2]);
      const bool continues = start ? slice->inputs[0] == rows && skip_index_changes(slice->inputs[1]) == start &&
                                         weights.format == matrices[0].format
                                   : scalar_of(slice->inputs[1]) == 0;
      if (!continues || weights.parts.size() != 1 ||
          !follows(stop, start, std::ssize(matrices), std::ssize(joined->inputs)))
        return {};
      rows = slice->inputs[0];
      start = stop;
      matrices.push_back(weights);
    }
    return rows;
  }

  bool match_products(Value rows) {
    for (const Gate& gate : match_gates(match_slices(rows, down_))) {
      const Columns gates = columns_of(gate.gate);
      const Columns ups = columns_of(gate.up);
      gather_ = match_slices(gates.source, gate_up_);
      const auto [tokens, token_of_row] = gathered(gather_);
      if (gates.source != ups.source || gates.count != ups.count || !tokens || rank_of(token_of_row) != 1 ||
          skip_index_changes(token_of_row) != token_of_row_ ||
          !steps_.has_shape(tokens, {tokens_, steps_.terms.integer(gate_up_[0].format.k)}))
        continue;
      for (Weights& both : gate_up_)
        both = both.rows(gates.first, gates.count).joined_with(both.rows(ups.first, ups.count), true);
      gate_ = gate.product();
      names_ = {gates.source->name, rows->name};
      return true;
    }
    return false;
  }

  SymbolicGraph& steps_;
  /// Each token's experts, the place of each sorted row among all those, its token, and the gather of the tokens.
  Value experts_, order_, token_of_row_, gather_;
  Term tokens_ = nullptr, rows_ = nullptr;
  FullyConnected gate_;
  std::vector<Weights> gate_up_, down_;
  std::array<std::string, 2> names_;
};

}  // namespace

std::function<void(Graph&)> match_sorted_mixture(Node& node, SymbolicGraph& steps) {
  return Matcher(steps).match(node.output());
}

}  // namespace nibble::graph
