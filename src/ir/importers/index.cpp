#include <algorithm>

#include "graph/primitives/gather.hpp"
#include "graph/primitives/host_table.hpp"
#include "graph/primitives/scatter.hpp"
#include "graph/primitives/search_sorted.hpp"
#include "graph/primitives/views.hpp"
#include "kernel_selector/walk.hpp"
#include "src/ir/importers/families.hpp"

namespace nibble::ir {
namespace {

auto scatter(Scatter::Kind kind) {
  return single([kind](Layer& layer) {
    constexpr std::array operations{"", "Add", "Subtract", "Multiply", "Minimum", "Maximum", "Add"};
    constexpr double infinity = std::numeric_limits<double>::infinity();
    constexpr std::array<double, operations.size()> identities{0, 0, 0, 1, infinity, -infinity, 0};
    const std::size_t chosen = layer.choice("reduction", {"none", "sum", "sub", "prod", "min", "max", "mean"});
    Values inputs = inputs_with_positions(layer, {1});
    if (chosen == 0) return layer.add(Scatter(kind), inputs);

    const auto apply = [&](Value data, Value updates, const selector::Operation* combine) {
      inputs[0] = data;
      inputs[2] = updates;
      return layer.add(Scatter(kind, combine), inputs);
    };
    const auto accumulate = [&](Value data, Value updates) {
      if (!layer.flag("use_init_val", true))
        data = apply(data, layer.filled_like(updates, within_type(identities.at(chosen), data.type())), nullptr);
      return apply(data, updates, &selector::operation(operations.at(chosen)));
    };
    const Value total = accumulate(layer.inputs[0], layer.inputs[2]);
    if (chosen + 1 < operations.size()) return total;
    return layer.eltwise(
        "Divide", {total, accumulate(layer.filled_like(layer.inputs[0], 1), layer.filled_like(layer.inputs[2], 1))});
  });
}

Value gather_tuples(Layer& layer) {
  const std::int64_t shared = layer.integer("batch_dims", 0);
  const Value picked = layer.add(Pick(Scatter::Kind::tuples, shared), inputs_with_positions(layer, {1}));
  if (layer.opset() >= 8 || shared < 2) return picked;
  // The first version joins the shared axes into one.
  return layer.reshape(picked, rank_of(picked) == dynamic ? dynamic : rank_of(picked) - shared + 1, {picked}, {},
                       [shared](Operands in) {
                         const auto end = static_cast<std::size_t>(shared);
                         return joined({product(in[0].shape, 0, end)}, sizes(in[0].shape, end, in[0].shape.size()));
                       });
}

Value reverse_sequence(Layer& layer) {
  const Value x = layer.inputs[0];
  const std::int64_t along = layer.integer("seq_axis", 1);
  const HostTable positions(DataType::i32, x->shape, 1, [along, across = layer.integer("batch_axis", 0)](Operands in) {
    const Shape& shape = in[0].shape;
    const std::size_t sequence = normalise_axis(along, in[0].rank());
    const std::size_t batch = normalise_axis(across, in[0].rank());
    const Shape lengths = in[1].value.to_integers();
    if (std::ssize(lengths) != shape[batch] ||
        std::ranges::any_of(lengths, [&](std::int64_t length) { return length < 0 || length > shape[sequence]; }))
      fail("its lengths do not fit shape {}", to_string(shape));
    const Shape strides = selector::dense_view(shape).strides;
    Tensor table = new_table(DataType::i32, shape);
    for (std::int64_t i = 0; std::cmp_less(i, table.get_size()); ++i) {
      const std::int64_t length = lengths[static_cast<std::size_t>(i / strides[batch] % shape[batch])];
      const std::int64_t position = i / strides[sequence] % shape[sequence];
      table.set_integer(static_cast<std::size_t>(i), position < length ? length - 1 - position : position);
    }
    return table;
  });
  return layer.add(Pick(Scatter::Kind::elements, along), {x, layer.add(positions, layer.inputs)});
}

Value one_hot(Layer& layer) {
  const std::int64_t axis = layer.integer("axis");
  Value indices =
      layer.add(Unsqueeze(), {layer.convert(as_positions(layer, layer.inputs[0]), DataType::i64), layer.list({axis})});
  if (layer.choice("negative_indices_mode", {"ignore_negative", "normalize"}) == 1) {
    const Value from_end = layer.eltwise("Add", {indices, layer.convert(layer.inputs[1], DataType::i64)});
    indices =
        layer.eltwise("Select", {layer.eltwise("Less", {indices, layer.scalar_like(indices, 0)}), from_end, indices});
  }
  std::optional<Shape> outline;
  if (indices->shape) outline.emplace(indices->shape->size(), 1)[normalise_axis(axis, rank_of(indices))] = dynamic;
  const HostTable classes(DataType::i64, outline, 1, [axis](Operands in) {
    Shape shape(in[0].shape.size(), 1);
    shape[normalise_axis(axis, in[0].rank())] = single_integer(in[1], "the depth");
    Tensor table = new_table(DataType::i64, shape);
    for (std::size_t i = 0; i < table.get_size(); ++i) table.set_integer(i, static_cast<std::int64_t>(i));
    return table;
  });
  return layer.eltwise("Select", {layer.eltwise("Equal", {indices, layer.add(classes, {indices, layer.inputs[1]})}),
                                  layer.inputs[2], layer.inputs[3]});
}

Value search_sorted(Layer& layer, Value bounds, Value values, bool counts_equal) {
  return layer.add(SearchSorted(counts_equal, layer.index_type("output_type", DataType::i64)), {bounds, values});
}

}  // namespace

std::vector<Importer> index_importers() {
  return {
      {"Gather", 3, 3, direct([](const Layer& layer) { return Gather(layer.integer("batch_dims", 0)); }, {1})},
      {"GatherElements", 2, 2,
       direct([](const Layer& layer) { return Pick(Scatter::Kind::elements, layer.integer("axis")); }, {1})},
      {"GatherND", 2, 2, single(gather_tuples)},
      {"ScatterUpdate", 4, 4, scatter(Scatter::Kind::slices)},
      {"ScatterElementsUpdate", 4, 4, scatter(Scatter::Kind::elements)},
      {"ScatterNDUpdate", 3, 3, scatter(Scatter::Kind::tuples)},
      {"ReverseSequence", 2, 2, single(reverse_sequence)},
      {"OneHot", 4, 4, single(one_hot)},
      {"Bucketize", 2, 2, single([](Layer& layer) {
         return search_sorted(layer, layer.inputs[1], layer.inputs[0], !layer.flag("with_right_bound", true));
       })},
      {"SearchSorted", 2, 2, single([](Layer& layer) {
         return search_sorted(layer, layer.inputs[0], layer.inputs[1], layer.flag("right_mode", false));
       })},
  };
}

}  // namespace nibble::ir
