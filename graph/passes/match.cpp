#include "graph/passes/match.hpp"

#include <algorithm>

#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {

namespace {

/// The columns that `value` takes, if it is a slice of nothing but the last axis.
std::optional<AxisRange> column_range(Value value, std::int64_t step = 1) {
  if (node_of<SlicePrimitive>(value) == nullptr || rank_of(value) < 1 || rank_of(value) != rank_of(value->inputs[0]))
    return std::nullopt;
  const auto cut = value->as<SlicePrimitive>()->cut(value->operands());
  if (!cut) return std::nullopt;
  for (std::size_t axis = 0; axis < cut->ranges.size(); ++axis) {
    if (cut->shape[axis] != cut->ranges[axis].count || (axis + 1 < cut->ranges.size() && !cut->ranges[axis].whole))
      return std::nullopt;
  }
  const AxisRange& last = cut->ranges.back();
  return last.count == dynamic || last.step != step ? std::nullopt : std::optional(last);
}

bool reads(const Node& user, const Node& node) {
  for (std::size_t i = 0; user.computed && i < user.inputs.size(); ++i) {
    if (user.inputs[i].node == &node && user.primitive->use_of(i) != Primitive::Use::shape) return true;
  }
  return false;
}

}  // namespace

Node* eltwise_of(Value value, std::string_view operation) {
  return node_of<Eltwise>(value) != nullptr && value->as<Eltwise>()->is(operation) ? value.node : nullptr;
}

std::array<std::pair<Value, Value>, 2> either_order(Value value, std::string_view operation) {
  const Node* node = eltwise_of(value, operation);
  if (node == nullptr) return {};
  return {{{node->inputs[0], node->inputs[1]}, {node->inputs[1], node->inputs[0]}}};
}

std::pair<Value, double> with_scalar(Value value, std::string_view operation) {
  for (const auto& [x, other] : either_order(value, operation)) {
    if (const auto number = scalar_of(other); number && rank_of(x) == rank_of(value)) return {x, *number};
    if (operation == "Divide") break;
  }
  return {};
}

Tensor constant_of(Value value) {
  while (eltwise_of(value, "Convert") != nullptr && value.type() == DataType::f32) value = value->inputs[0];
  return node_of<Constant>(value) != nullptr ? value->known : Tensor{};
}

std::optional<double> scalar_of(Value value) {
  const Tensor tensor = constant_of(value);
  return tensor && tensor.get_size() == 1 ? std::optional(tensor.get_float(0)) : std::nullopt;
}

std::optional<std::vector<std::int64_t>> integers_of(Value value) {
  const Tensor tensor = constant_of(value);
  return tensor && tensor.get_size() <= 64 ? std::optional(tensor.to_integers()) : std::nullopt;
}

std::int64_t rank_of(Value value) { return value && value->shape ? std::ssize(*value->shape) : -1; }

std::int64_t width_of(Value value) { return rank_of(value) > 0 ? value->shape->back() : dynamic; }

Tensor row_constant(Value value, std::int64_t width, std::int64_t rank) {
  const Tensor tensor = constant_of(value);
  if (!tensor || width <= 0 || rank_of(value) > rank) return {};
  const auto size = static_cast<std::int64_t>(tensor.get_size());
  if (size != 1 && (size != width || width_of(value) != width)) return {};
  Tensor row(DataType::f32, {width});
  for (std::size_t i = 0; i < row.get_size(); ++i) row.set_float(i, tensor.get_float(size == 1 ? 0 : i));
  return row;
}

bool all_readers(Value value, const std::function<bool(const Node*)>& holds) {
  // From the back, since the users that a pass has done with gather in front.
  return std::all_of(value->users.rbegin(), value->users.rend(),
                     [&](const Node* user) { return !reads(*user, *value.node) || holds(user); });
}

bool has_readers(Value value, std::size_t count) {
  std::size_t seen = 0;
  const auto is_within = [&](const Node* /*reader*/) { return ++seen <= count; };
  return value && all_readers(value, is_within) && seen == count;
}

bool has_one_reader(Value value) { return has_readers(value, 1); }

bool may_match(Value a, Value b) {
  const auto fits = [](std::int64_t x, std::int64_t y) {
    return x == y || (std::min(x, y) == dynamic && std::max(x, y) != 1);
  };
  return rank_of(a) >= 0 && rank_of(b) >= 0 && std::ranges::equal(*a->shape, *b->shape, fits);
}

Columns columns_of(Value value) {
  Columns columns{value, 0, width_of(value)};
  while (const auto range = column_range(columns.source))
    columns = {columns.source->inputs[0], columns.first + range->start,
               columns.source == value ? range->count : columns.count};
  return columns;
}

std::optional<Columns> alternate_columns_of(Value value) {
  const auto range = column_range(value, 2);
  if (!range || 2 * range->count != width_of(value->inputs[0])) return std::nullopt;
  return Columns{value->inputs[0], range->start, range->count};
}

Value add_column_slice(Graph& graph, const std::string& name, const Columns& columns) {
  return graph.add(name, Slice(),
                   {columns.source, graph.integers({columns.first}), graph.integers({columns.first + columns.count}),
                    graph.integers({1}), graph.integers({-1})});
}

Value skip_views(Value value) {
  while (node_of<ViewPrimitive>(value) != nullptr) value = value->inputs[0];
  return value;
}

Value transposed_from(Value value, const std::vector<std::int64_t>& order) {
  return node_of<Transpose>(value) != nullptr && integers_of(value->inputs[1]) == order ? value->inputs[0] : Value{};
}

}  // namespace nibble::graph
