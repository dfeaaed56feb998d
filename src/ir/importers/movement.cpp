#include "graph/primitives/shifts.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/views.hpp"
#include "src/ir/importers/families.hpp"

namespace nibble::ir {
namespace {

Values split(Layer& layer) {
  if (layer.inputs.size() == 2 && std::cmp_not_equal(layer.integer("num_splits"), layer.outputs)) {
    fail("it splits into {} parts and has {} outputs", layer.integer("num_splits"), layer.outputs);
  }
  Values inputs = layer.inputs;
  // Each part would go through all the lengths again, so constant ones are added up here.
  const auto lengths = inputs.size() > 2 && inputs[2]->known
                           ? Operand{nullptr, inputs[2].type(), *inputs[2]->shape, inputs[2]->known}.integers()
                           : std::nullopt;
  const auto fixed = lengths ? std::make_shared<const SplitLengths>(*lengths) : nullptr;
  if (fixed) inputs.pop_back();
  Values parts;
  for (std::size_t i = 0; i < layer.outputs; ++i)
    parts.push_back(layer.add(SplitPart(i, layer.outputs, fixed), inputs));
  return parts;
}

/// Passes search a node's inputs for each of them that they rewrite, so thousands are joined in two rounds.
Value concat(Layer& layer) {
  constexpr std::ptrdiff_t most_parts = 256;
  const Concat primitive(layer.integer("axis"));
  if (std::ssize(layer.inputs) <= most_parts) return layer.add(primitive, layer.inputs);
  Values groups;
  for (auto first = layer.inputs.begin(); first != layer.inputs.end();) {
    const auto end = first + std::min(most_parts, layer.inputs.end() - first);
    groups.push_back(layer.add(primitive, {std::exchange(first, end), end}));
  }
  return layer.add(primitive, groups);
}

Value pad(Layer& layer) {
  Values inputs = layer.inputs;
  const auto mode = Pad::Mode(layer.choice("pad_mode", {"constant", "edge", "reflect", "symmetric"}));
  inputs.resize(3);
  if (mode == Pad::Mode::constant)
    inputs.push_back(layer.inputs.size() > 3 ? layer.inputs[3] : layer.scalar_like(inputs[0], 0));
  return layer.add(Pad(mode), inputs);
}

}  // namespace

std::vector<Importer> movement_importers() {
  return {
      {"Reshape", 2, 2, direct([](const Layer& layer) { return Reshape(layer.flag("special_zero", false)); })},
      {"Squeeze", 1, 2, direct<Squeeze>()},
      {"Unsqueeze", 2, 2, direct<Unsqueeze>()},
      {"Transpose", 2, 2, direct<Transpose>()},
      {"Tile", 2, 2, direct<Tile>()},
      {"Broadcast", 2, 3, direct([](const Layer& layer) {
         return Broadcast(Broadcast::Mode(layer.choice("mode", {"numpy", "bidirectional", "explicit"})));
       })},
      {"Concat", 1, any_number, single(concat)},
      {"Slice", 4, 5, direct<Slice>({1, 2, 3})},
      {"StridedSlice", 3, 4,
       direct(
           [](const Layer& layer) {
             return StridedSlice({layer.integers("begin_mask"), layer.integers("end_mask"),
                                  layer.integers("new_axis_mask"), layer.integers("shrink_axis_mask"),
                                  layer.integers("ellipsis_mask")});
           },
           {1, 2})},
      {"Split", 2, 2, split},
      {"VariadicSplit", 3, 3, split},

      {"SliceScatter", 5, 6, direct<SliceScatter>({2, 3, 4})},
      {"Pad", 3, 4, single(pad)},
      {"Roll", 3, 3, direct<Roll>()},
      {"Reverse", 2, 2, direct<Reverse>()},
  };
}

}  // namespace nibble::ir
