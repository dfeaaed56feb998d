#include <algorithm>
#include <map>
#include <numeric>

#include "graph/passes/match.hpp"
#include "graph/primitives/copies.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/gather.hpp"
#include "graph/primitives/matmul.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/views.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {
namespace {

/// The constants of (codes - zeros) * scales. Only the codes are always there.
struct Chain {
  Tensor codes, zeros, scales;
};

Value skip_widening(Value value) {
  while (eltwise_of(value, "Convert") != nullptr && value.type() == DataType::f32) value = value->inputs[0];
  return value;
}

std::optional<Chain> match_chain(Value value) {
  while (skip_views(skip_widening(value)) != value) value = skip_views(skip_widening(value));
  const auto match_codes = [](Value codes, const Tensor& scales) -> std::optional<Chain> {
    const Node* subtract = eltwise_of(skip_widening(codes), "Subtract");
    Chain chain{constant_of(subtract != nullptr ? subtract->inputs[0] : codes),
                subtract != nullptr ? constant_of(subtract->inputs[1]) : Tensor{}, scales};
    if (!chain.codes || (subtract != nullptr && !chain.zeros)) return std::nullopt;
    const DataType type = chain.codes.get_element_type();
    const bool compressed = type != DataType::boolean && type != DataType::f8e8m0 && bit_width(type) <= 8;
    const bool dense = is_floating(type) && bit_width(type) > 8 && type != DataType::f64 && !chain.zeros && !scales;
    return compressed || dense ? std::optional(std::move(chain)) : std::nullopt;
  };
  for (const auto& [codes, scales] : either_order(value, "Multiply")) {
    if (auto chain = constant_of(scales) ? match_codes(codes, constant_of(scales)) : std::nullopt) {
      if (broadcast_shapes(chain->codes.get_shape(), chain->scales.get_shape()) == chain->codes.get_shape())
        return chain;
    }
  }
  return match_codes(value, {});
}

/// How a table that is broadcast to the codes lies along their axes [first, end): it has `entries` entries, each shared
/// by the same number of neighbours.
std::optional<std::int64_t> entries_along(const Shape& table, const Shape& codes, std::size_t first, std::size_t end) {
  std::int64_t entries = 1;
  bool shared = false;
  for (std::size_t axis = first; axis < end; ++axis) {
    if (table[axis] != 1 && (shared || table[axis] != codes[axis])) return std::nullopt;
    shared = shared || table[axis] != codes[axis];
    entries *= table[axis];
  }
  return entries;
}

/// Addresses `values` by the rows and columns of an n x k matrix whose codes are stored by rows, or else by columns.
std::optional<Table> as_table(const Tensor& values, const Shape& codes, std::int64_t n, std::int64_t k, bool by_rows) {
  if (values.get_shape().size() > codes.size()) return std::nullopt;
  if (values.get_size() == static_cast<std::size_t>(n * k)) return Table{values, by_rows ? k : 1, by_rows ? 1 : n, 1};
  if (values.get_size() == 1) return Table{values, 0, 0, k};
  const Shape shape = joined(Shape(codes.size() - values.get_shape().size(), 1), values.get_shape());
  std::size_t split = 0;
  while (split < codes.size() && product(codes, 0, split) != (by_rows ? n : k)) ++split;
  const auto outer = entries_along(shape, codes, 0, split);
  const auto inner = entries_along(shape, codes, split, codes.size());
  if (product(codes, 0, split) != (by_rows ? n : k) || !outer || !inner) return std::nullopt;
  const auto [rows, groups] = by_rows ? std::pair(*outer, *inner) : std::pair(*inner, *outer);
  if (rows != 1 && rows != n) return std::nullopt;
  return Table{values, rows == 1 ? 0 : by_rows ? groups : 1, by_rows ? 1 : rows, k / groups};
}

/// Zero points take a byte each where they are whole numbers that fit one.
DataType zero_point_type(const Tensor& zeros, const selector::WeightsFormat& format) {
  for (std::size_t i = 0; i < zeros.get_size() && zeros.get_element_type() != format.type; ++i) {
    const double stored = zeros.get_float(i) + format.code_bias();
    if (!(stored >= 0 && stored <= 255) || stored != static_cast<int>(stored)) return DataType::f32;
  }
  return is_floating(format.type) ? DataType::f32 : DataType::u8;
}

/// Scales take two bytes each where f16 holds them all, as it does the powers of two of any trained mxfp4 model.
DataType scale_type(const Tensor& scales) {
  if (scales.get_element_type() != DataType::f8e8m0)
    return scales.get_element_type() == DataType::f16 ? DataType::f16 : DataType::f32;
  constexpr int bias = 127;
  std::uint8_t least = bias;
  std::uint8_t most = bias;
  for (const std::uint8_t code : std::span(scales.data<std::uint8_t>(), scales.get_size()))
    least = std::min(least, code), most = std::max(most, code);
  return least >= bias - 24 && most <= bias + 15 ? DataType::f16 : DataType::f32;
}

/// The matrix behind `value`, which is [N, K] or [experts, N, K] if `by_rows`, and else [K, N].
std::optional<Weights> match_weights(Value value, bool by_rows) {
  while (const Value stored = transposed_from(skip_widening(value), {1, 0})) value = stored, by_rows = !by_rows;
  const std::int64_t rank = rank_of(value);
  if (value.type() != DataType::f32 || rank < 2 || rank > (by_rows ? 3 : 2) || element_count(*value->shape) <= 0)
    return std::nullopt;
  auto chain = match_chain(value);
  if (!chain || static_cast<std::int64_t>(chain->codes.get_size()) != element_count(*value->shape)) return std::nullopt;

  const Shape& shape = *value->shape;
  selector::WeightsFormat format{chain->codes.get_element_type(), shape[by_rows ? rank - 2 : 1],
                                 shape[by_rows ? rank - 1 : 0], rank == 3 ? shape[0] : 0};
  if (std::max(format.n, format.k) >= std::int64_t{1} << 30) return std::nullopt;
  const auto table = [&](const Tensor& values) {
    return as_table(values, chain->codes.get_shape(), element_count(shape) / format.k, format.k, by_rows);
  };
  WeightRows rows{*table(chain->codes), {}, {}, 0, format.n, format.n};
  format.group = format.k;
  if (bit_width(format.type) > 8) return Weights(format, {rows});

  const double one = 1;
  const auto scales = table(chain->scales ? chain->scales : Tensor::from_floats(DataType::f16, {}, {&one, 1}));
  const auto zeros = table(chain->zeros ? chain->zeros : Tensor(DataType::f32, {}));
  if (!scales || !zeros) return std::nullopt;
  rows.scales = *scales;
  format.scale_type = scale_type(scales->values);
  format.group = std::gcd(scales->group, zeros->group);
  if (zeros->values.get_size() == 1) {
    format.zero = static_cast<float>(zeros->values.get_float(0) + format.code_bias());
  } else {
    rows.zeros = *zeros;
    format.zero_type = zero_point_type(zeros->values, format);
  }
  return Weights(format, {rows});
}

}  // namespace

void recognise_weights(Graph& graph, const PassSettings& /*settings*/) {
  // One chain may feed several nodes, as tied embeddings do.
  std::map<std::pair<Node*, bool>, Value> known;
  const auto weights_for = [&](Value value, bool by_rows) {
    const auto [entry, is_new] = known.try_emplace({skip_widening(value).node, by_rows});
    if (auto weights = is_new ? match_weights(value, by_rows) : std::nullopt)
      entry->second = graph.add(value->name, *weights, {});
    return entry->second;
  };

  for (Node* node : graph.nodes()) {
    if (const auto* matmul = node->as<MatMul>()) {
      Value x = node->inputs[0];
      const Value matrix = node->inputs[1];
      const bool stacked = rank_of(matrix) == 3;
      if (stacked && (rank_of(x) != 3 || (*x->shape)[0] != (*matrix->shape)[0])) continue;
      const Value weights = matmul->transpose_a && rank_of(x) < 0 ? Value{} : weights_for(matrix, matmul->transpose_b);
      if (!weights) continue;
      if (matmul->transpose_a && rank_of(x) > 1) {
        std::vector<std::int64_t> order(x->shape->size());
        std::iota(order.begin(), order.end(), 0);
        std::swap(order.back(), order[order.size() - 2]);
        x = graph.add(node->name + "/transpose", Transpose(), {x, graph.integers(order)});
      }
      Graph::replace(node->output(), graph.add(node->name, FullyConnected(), {x, weights, {}, {}, {}, {}}));
    } else if (const auto* gather = node->as<Gather>()) {
      const Value table = node->inputs[0];
      const auto axis = scalar_of(node->inputs[2]);
      if (gather->batch_dims != 0 || rank_of(table) != 2 || (axis != 0 && axis != -2) || constant_of(node->inputs[1]))
        continue;
      if (const Value weights = weights_for(table, true)) {
        Graph::replace(node->output(), graph.add(node->name, Embedding(), {weights, node->inputs[1]}));
      }
    }
  }
}

}  // namespace nibble::graph
