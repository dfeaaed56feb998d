#include "graph/primitives/cumulative_sum.hpp"
#include "graph/primitives/reduce.hpp"
#include "src/ir/formula.hpp"
#include "src/ir/importers/families.hpp"

namespace nibble::ir {
namespace {

auto reduction(Reduction kind) {
  return direct([kind](const Layer& layer) { return Reduce(kind, layer.flag("keep_dims", false)); });
}

Values top_k(Layer& layer) {
  const TopK primitive(layer.integer("axis"), layer.choice("mode", {"max", "min"}) == 0,
                       layer.choice("sort", {"value", "none", "index"}) == 2,
                       layer.index_type("index_element_type", DataType::i32));
  const Value values = layer.add(primitive, inputs_with_positions(layer, {1}));
  return {values, values->output(1)};
}

Value sum_of(Layer& layer, Value terms) {
  return layer.add(Reduce(Reduction::sum, layer.flag("keep_dims", false)), {terms, layer.inputs[1]});
}

/// Of integers it is rounded down, where Sqrt rounds to the nearest, and their squares must not wrap.
Value euclidean_norm(Layer& layer) {
  const Formula x{&layer, layer.inputs[0]};
  if (is_floating(x.value.type())) return layer.eltwise("Sqrt", {sum_of(layer, x * x.value)});
  const Formula wide = x.as(DataType::u64);
  const Formula sum{&layer, sum_of(layer, wide * wide.value)};
  const Formula root = sum.apply("Sqrt");
  return root.apply("Minimum", sum.apply("Divide", root.value).value).as(x.value.type());
}

Value cumulative_sum(Layer& layer) {
  return layer.add(CumulativeSum(layer.flag("exclusive", false), layer.flag("reverse", false)),
                   {layer.inputs[0], layer.inputs.size() > 1 ? layer.inputs[1] : layer.list({0})});
}

}  // namespace

std::vector<Importer> reduction_importers() {
  return {
      {"ReduceSum", 2, 2, reduction(Reduction::sum)},
      {"ReduceMean", 2, 2, reduction(Reduction::mean)},
      {"ReduceProd", 2, 2, reduction(Reduction::product)},
      {"ReduceMax", 2, 2, reduction(Reduction::max)},
      {"ReduceMin", 2, 2, reduction(Reduction::min)},
      {"ReduceLogicalOr", 2, 2, reduction(Reduction::max)},
      {"ReduceLogicalAnd", 2, 2, reduction(Reduction::min)},

      {"ReduceL1", 2, 2, single([](Layer& layer) { return sum_of(layer, layer.eltwise("Abs", {layer.inputs[0]})); })},
      {"ReduceL2", 2, 2, single(euclidean_norm)},
      {"TopK", 2, 2, top_k},
      {"CumSum", 1, 2, single(cumulative_sum)},
  };
}

}  // namespace nibble::ir
