#include "graph/passes/fuse_rotation_tables.hpp"

#include "graph/passes/match.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/copies.hpp"
#include "graph/primitives/rotation_tables.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

using enum selector::Attention::Input;

/// `factor` times a function of `angles`, which is [batch, frequencies, tokens].
struct Table {
  Value angles;
  std::int64_t copies;
  float factor;

  bool operator==(const Table&) const = default;
};

Value before_copies(Value value) {
  if (node_of<Tile>(value) == nullptr) return value;
  const auto repeats = integers_of(value->inputs[1]);
  const bool along_rows = repeats && std::ssize(*repeats) == rank_of(value->inputs[0]) && !repeats->empty() &&
                          std::count(repeats->begin(), repeats->end() - 1, 1) == std::ssize(*repeats) - 1;
  return along_rows ? value->inputs[0] : Value{};
}

std::optional<Table> table_of(Value table, std::string_view function) {
  const Node* for_heads = node_of<Unsqueeze>(before_copies(table));
  if (for_heads == nullptr || rank_of(table) != 4 || (*table->shape)[1] != 1 || rank_of(for_heads->inputs[0]) != 3)
    return std::nullopt;
  const auto [scaled, factor] = with_scalar(for_heads->inputs[0], "Multiply");
  const Node* applied = eltwise_of(scaled ? scaled : for_heads->inputs[0], function);
  const Value angles = applied != nullptr ? transposed_from(before_copies(applied->inputs[0]), {0, 2, 1}) : Value{};
  if (rank_of(angles) != 3 || angles.type() != DataType::f32) return std::nullopt;
  const std::int64_t count = (*angles->shape)[1];
  if (count < 1 || width_of(table) < count || width_of(table) % count != 0) return std::nullopt;
  return Table{angles, width_of(table) / count, scaled ? static_cast<float>(factor) : 1};
}

Value add_tables(Graph& graph, const Table& table) {
  for (const auto& [frequencies, floats] : either_order(table.angles, "Multiply")) {
    if (rank_of(floats) != 3 || (*floats->shape)[1] != 1 ||
        frequencies->shape != Shape{1, (*table.angles->shape)[1], 1})
      continue;
    const Node* convert = eltwise_of(floats, "Convert");
    const bool from_integers = convert != nullptr && (convert->inputs[0].type() == DataType::i64 ||
                                                      convert->inputs[0].type() == DataType::i32);
    return graph.add(table.angles->name, RotationTables(table.copies, table.factor),
                     {from_integers ? convert->inputs[0] : floats, frequencies});
  }
  return {};
}

}  // namespace

void fuse_rotation_tables(Graph& graph, const PassSettings& /*settings*/) {
  std::map<std::tuple<const Node*, std::int64_t, float>, Value> fused;
  for (Node* node : graph.nodes()) {
    if (node->as<CachedAttention>() == nullptr || !node->inputs[cosines_input]) continue;
    const std::optional<Table> table = table_of(node->inputs[cosines_input], "Cos");
    if (!table || table != table_of(node->inputs[sines_input], "Sin")) continue;
    Value& tables = fused[{table->angles.node, table->copies, table->factor}];
    if (!tables) tables = add_tables(graph, *table);
    if (!tables) continue;
    Graph::set_input(*node, cosines_input, tables->output(0));
    Graph::set_input(*node, sines_input, tables->output(1));
  }
}

}  // namespace nibble::graph
