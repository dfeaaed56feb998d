#include "graph/passes/expert_routers.hpp"

#include <algorithm>

#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/experts.hpp"
#include "graph/primitives/gather.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

constexpr std::int64_t most_routed_experts = 2048;

/// The input of a softmax along the last of two axes.
Value softmax_input(Value value) {
  return node_of<Softmax>(value) != nullptr && (value->as<Softmax>()->axis + 2) % 2 == 1 ? value->inputs[0] : Value{};
}

/// The constant behind `value`, if that is one number for each of the experts that `top` chose.
Value factors_in(Value value, const Node* top) {
  if (node_of<Gather>(value) == nullptr || value->as<Gather>()->batch_dims != 0) return {};
  const Value table = value->inputs[0];
  const bool fits = node_of<Constant>(table) != nullptr && table.type() == DataType::f32 &&
                    table->shape == Shape{width_of(top->inputs[0])};
  return fits && top_k_of(value->inputs[1]) == top ? table : Value{};
}

}  // namespace

bool is_sum_over(Value value, std::int64_t axis, bool keep_dims) {
  if (node_of<Reduce>(value) == nullptr) return false;
  const auto given = scalar_of(value->inputs[1]);
  return value->as<Reduce>()->reduction == Reduction::sum && value->as<Reduce>()->keep_dims == keep_dims &&
         (given == axis || given == axis - rank_of(value->inputs[0]));
}

bool is_filled_with(Value value, double number) {
  while (node_of<Broadcast>(value) != nullptr || node_of<Slice>(value) != nullptr ||
         eltwise_of(value, "Convert") != nullptr)
    value = value->inputs[0];
  const Tensor values = constant_of(value);
  return values && std::ranges::all_of(values.to_floats(), [&](double x) { return x == number; });
}

bool shaped(SymbolicGraph& steps, Value value, Value reference,
            const std::function<TermList(const TermList&)>& expected) {
  const auto& shape = steps.entry(*reference.node).shape;
  return shape && steps.has_shape(value, expected(*shape));
}

Node* top_k_of(Value indices) {
  while (eltwise_of(indices, "Convert") != nullptr && !is_floating(indices.type()) && bit_width(indices.type()) >= 32)
    indices = indices->inputs[0];
  const bool along_experts = node_of<TopK>(indices) != nullptr && (indices->as<TopK>()->axis + 2) % 2 == 1;
  return along_experts && indices.port == 1 && rank_of(indices) == 2 ? indices.node : nullptr;
}

Router match_router(Value weights, Value experts, SymbolicGraph& steps) {
  Router router{weights, experts};
  Node* top = top_k_of(experts);
  const Value ranked = top->inputs[0];
  if (!top->as<TopK>()->largest || width_of(ranked) < 1 || width_of(ranked) > most_routed_experts) return router;
  if (node_of<Slice>(weights) != nullptr && shaped(steps, weights, weights->inputs[0])) weights = weights->inputs[0];
  for (const auto& [plain, gathered] : either_order(weights, "Multiply")) {
    if (const Value factors = factors_in(gathered, top)) weights = plain, router.factors = factors;
  }
  if (softmax_input(weights) == top->output(0)) return {router.weights, experts, ranked, true, router.factors};
  const Node* divide = eltwise_of(weights, "Divide");
  router.renormalise =
      divide != nullptr && is_sum_over(divide->inputs[1], 1, true) && divide->inputs[1]->inputs[0] == divide->inputs[0];
  if ((router.renormalise ? divide->inputs[0] : weights) == top->output(0)) router.scores = softmax_input(ranked);
  return router;
}

Additions match_additions(Value sum, SymbolicGraph& steps) {
  constexpr std::size_t most_addends = 2;
  Additions additions{sum};
  for (Value value = sum; has_one_reader(value) && additions.addends.size() < most_addends;) {
    const Value reader = value->readers()[0]->output();
    for (const auto& [own, other] : either_order(reader, "Add")) {
      if (own != value || !shaped(steps, own, other) || node_of<Parameter>(other) != nullptr) continue;
      // Several are added to each other as rows.
      if (!additions.addends.empty() &&
          (width_of(other) != width_of(sum) || width_of(additions.result) != width_of(sum)))
        continue;
      additions.result = reader;
      additions.addends.push_back(other);
    }
    if (reader != additions.result && (node_of<ViewPrimitive>(reader) == nullptr || reader->inputs[0] != value)) break;
    value = reader;
  }
  return additions;
}

void match_shared_expert(Additions& additions, SymbolicGraph& steps) {
  // The other addend gives the combine its shape.
  if (additions.addends.size() != 2) return;
  const Value product = skip_views(additions.addends.front());
  if (rank_of(product) != 2 || width_of(product) != width_of(additions.result) || !has_one_reader(product)) return;
  const auto one_column = [&](const TermList& shape) { return TermList{shape[0], steps.terms.integer(1)}; };
  for (const auto& [rows, gate] : either_order(product, "Multiply")) {
    if (!shaped(steps, rows, product) || !shaped(steps, gate, product, one_column)) continue;
    additions = {additions.result, {additions.addends.back()}, rows, gate};
    return;
  }
}

Router add_routing(Graph& graph, const std::string& name, Router router) {
  if (router.scores) {
    const ExpertRouting primitive(width_of(router.experts), router.renormalise, bool(router.factors));
    std::vector inputs{router.scores};
    if (router.factors) inputs.push_back(router.factors);
    const Value routing = graph.add(name + "/routing", primitive, inputs);
    return {routing->output(0), routing->output(1)};
  }
  if (router.experts.type() != DataType::i32)
    router.experts = graph.add(name + "/experts", Eltwise::convert(DataType::i32), {router.experts});
  return router;
}

Value add_combine(Graph& graph, const std::string& name, Value rows, bool by_expert, const Router& router,
                  const Additions& additions) {
  Value addend = additions.addends.empty() ? Value{} : additions.addends.back();
  if (additions.addends.size() == 2) {
    // As rows, the addition can join whatever computes a shared expert's.
    const std::int64_t width = width_of(addend);
    const auto as_rows = [&](Value value) {
      if (rank_of(skip_views(value)) == 2 && width_of(skip_views(value)) == width) return skip_views(value);
      return graph.add(name + "/rows", Reshape(false), {value, graph.integers({-1, width})});
    };
    const Value both = graph.add(name + "/addends", Eltwise::single("Add", {DataType::f32, DataType::f32}),
                                 {as_rows(additions.addends[0]), as_rows(addend)});
    addend = graph.add(name + "/addends", Reshape(false),
                       {both, graph.add(name + "/shape", ShapeOf(DataType::i64), {addend})});
  }
  std::vector inputs{rows, router.weights, by_expert ? router.experts : Value{}, addend};
  if (additions.shared) inputs.insert(inputs.end(), {additions.shared, additions.gate});
  return graph.add(name, ExpertCombine(by_expert, bool(additions.shared)), inputs);
}

}  // namespace nibble::graph
