#pragma once

#include <array>

#include "graph/passes/passes.hpp"

/// Small questions that the passes ask. Each answers null, none or false for an empty Value.
namespace nibble::graph {

/// The node behind `value` if its primitive is a P.
template <class P>
Node* node_of(Value value) {
  return value && value->as<P>() != nullptr ? value.node : nullptr;
}

/// The node behind `value` if it is that one elementwise operation.
Node* eltwise_of(Value value, std::string_view operation);

/// The two inputs of such a node in both orders; two empty pairs for another node.
std::array<std::pair<Value, Value>, 2> either_order(Value value, std::string_view operation);

/// The other operand of an operation with one number, and that number; an empty Value for another node. Only a
/// Divide's number must come second.
std::pair<Value, double> with_scalar(Value value, std::string_view operation);

/// The constant behind `value`, looking through conversions to f32; else an empty tensor.
Tensor constant_of(Value value);
std::optional<double> scalar_of(Value value);
std::optional<std::vector<std::int64_t>> integers_of(Value value);

/// -1 if not known.
std::int64_t rank_of(Value value);
/// The size of the last axis, or `dynamic`.
std::int64_t width_of(Value value);

/// A constant that varies along the last axis only, as f32 [width]; else an empty tensor. `rank` is the most it may
/// have.
Tensor row_constant(Value value, std::int64_t width, std::int64_t rank);

/// These stop at the first reader that settles it, so each of a node's thousands of readers may ask.
bool all_readers(Value value, const std::function<bool(const Node*)>& holds);
/// Whether just `count` uses need the node's elements.
bool has_readers(Value value, std::size_t count);
bool has_one_reader(Value value);

/// Whether the sizes that are known before inference allow the two to have one shape.
bool may_match(Value a, Value b);

/// Columns [first, first + count) of `source`.
struct Columns {
  Value source;
  std::int64_t first, count;
};

/// Looks through a slice of the last axis; any other value is all of its own columns.
Columns columns_of(Value value);
/// The even or the odd columns of a tensor, with `first` 0 or 1; none for any other value.
std::optional<Columns> alternate_columns_of(Value value);
Value add_column_slice(Graph& graph, const std::string& name, const Columns& columns);

/// Looks through reshapes, squeezes and unsqueezes.
Value skip_views(Value value);

/// The input of a transpose with that order.
Value transposed_from(Value value, const std::vector<std::int64_t>& order);

}  // namespace nibble::graph
