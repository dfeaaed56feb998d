#include <numeric>

#include "graph/primitives/host_table.hpp"
#include "graph/primitives/restride.hpp"
#include "graph/primitives/shifts.hpp"
#include "graph/primitives/sliding.hpp"
#include "src/ir/importers/families.hpp"

namespace nibble::ir {
namespace {

using Order = std::vector<std::size_t>;

std::int64_t block_size(const Layer& layer) {
  const std::int64_t size = layer.integer("block_size", 1);
  if (size < 1) fail("its block size is {}", size);
  return size;
}

void require_rank(const Operand& operand, std::int64_t least) {
  if (operand.rank() < least) fail("it takes at least {} axes, not shape {}", least, to_string(operand.shape));
}

/// Cuts each axis of `from` into [size / block, block], and appends that to `split` and the quotient to `shape`.
/// Returns where the quotients lie in `split`, and where the blocks do.
std::pair<Order, Order> cut_axes(const Shape& from, const Shape& blocks, Shape& split, Shape& shape) {
  std::pair<Order, Order> places;
  for (std::size_t axis = 0; axis < from.size(); ++axis) {
    if (from[axis] % blocks[axis] != 0)
      fail("sizes {} are not multiples of the blocks {}", to_string(from), to_string(blocks));
    places.first.push_back(split.size());
    places.second.push_back(split.size() + 1);
    split.insert(split.end(), {from[axis] / blocks[axis], blocks[axis]});
    shape.push_back(from[axis] / blocks[axis]);
  }
  return places;
}

Order in_turn(std::initializer_list<Order> parts) {
  Order all;
  for (const Order& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

/// Appends the axes `from` to `split`, and has each followed in `order` by its block, which lies from `first_block` on.
void merge_axes(const Shape& from, const Shape& blocks, std::size_t first_block, Shape& split, Order& order,
                Shape& shape) {
  for (std::size_t axis = 0; axis < from.size(); ++axis) {
    order.insert(order.end(), {split.size(), first_block + axis});
    split.push_back(from[axis]);
    shape.push_back(element_count({from[axis], blocks[axis]}));
  }
}

Restride space_to_depth(const Layer& layer) {
  return Restride([block = block_size(layer),
                   depth_first = layer.choice("mode", {"blocks_first", "depth_first"}) == 1](Operands in) {
    require_rank(in[0], 3);
    const Shape& x = in[0].shape;
    const Shape blocks(x.size() - 2, block);
    Shape split{x[0], x[1]};
    Shape shape{x[0], element_count(joined({x[1]}, blocks))};
    const auto [outer, inner] = cut_axes(sizes(x, 2, x.size()), blocks, split, shape);
    return regrouped(x, split, depth_first ? in_turn({{0, 1}, inner, outer}) : in_turn({{0}, inner, {1}, outer}),
                     shape);
  });
}

Restride depth_to_space(const Layer& layer) {
  return Restride([block = block_size(layer),
                   depth_first = layer.choice("mode", {"blocks_first", "depth_first"}) == 1](Operands in) {
    require_rank(in[0], 3);
    const Shape& x = in[0].shape;
    const Shape blocks(x.size() - 2, block);
    Shape shape{x[0], x[1] / element_count(blocks)};
    Shape split = depth_first ? joined(shape, blocks) : joined(joined({x[0]}, blocks), {shape[1]});
    Order order{0, depth_first ? 1 : split.size() - 1};
    merge_axes(sizes(x, 2, x.size()), blocks, depth_first ? 2 : 1, split, order, shape);
    return regrouped(x, split, order, shape);
  });
}

/// The blocks of all axes but the batch.
Shape batch_blocks(Operands in) {
  require_rank(in[0], 2);
  const Shape blocks = as_sizes(*in[1].integers());
  if (blocks.size() != in[0].shape.size() || element_count(blocks) == 0 || blocks[0] != 1)
    fail("blocks {} do not fit shape {}", to_string(blocks), to_string(in[0].shape));
  return sizes(blocks, 1, blocks.size());
}

Value padded(Layer& layer, Value x, Value before, Value after) {
  return layer.add(Pad(Pad::Mode::constant), {x, before, after, layer.scalar_like(x, 0)});
}

Value space_to_batch(Layer& layer) {
  const Restride move([](Operands in) {
    const Shape blocks = batch_blocks(in);
    const Shape& x = in[0].shape;
    Shape split{x[0]};
    Shape shape{element_count(joined({x[0]}, blocks))};
    const auto [outer, inner] = cut_axes(sizes(x, 1, x.size()), blocks, split, shape);
    return regrouped(x, split, in_turn({inner, {0}, outer}), shape);
  });
  return layer.add(move, {padded(layer, layer.inputs[0], layer.inputs[2], layer.inputs[3]), layer.inputs[1]});
}

Value batch_to_space(Layer& layer) {
  const Restride move([](Operands in) {
    const Shape blocks = batch_blocks(in);
    const Shape& x = in[0].shape;
    Shape shape{x[0] / element_count(blocks)};
    Shape split = joined(blocks, shape);
    Order order{blocks.size()};
    merge_axes(sizes(x, 1, x.size()), blocks, 0, split, order, shape);
    return regrouped(x, split, order, shape);
  });
  const auto cropped = [&](Value crops) { return layer.eltwise("Negative", {layer.convert(crops, DataType::i64)}); };
  return padded(layer, layer.add(move, {layer.inputs[0], layer.inputs[1]}), cropped(layer.inputs[2]),
                cropped(layer.inputs[3]));
}

Restride shuffle_channels(const Layer& layer) {
  const std::int64_t groups = layer.integer("group", 1);
  if (groups < 1) fail("it has {} groups", groups);
  return Restride([groups, given = layer.integer("axis", 1)](Operands in) {
    const Shape& x = in[0].shape;
    const std::size_t axis = normalise_axis(given, in[0].rank());
    return regrouped(x, {product(x, 0, axis), groups, x[axis] / groups, product(x, axis + 1, x.size())}, {0, 2, 1, 3},
                     x);
  });
}

Value extract_image_patches(Layer& layer) {
  Sliding sliding{layer.integers("strides"), layer.integers("rates")};
  sliding.padding = Sliding::Padding(1 + layer.choice("auto_pad", {"valid", "same_upper", "same_lower"}));
  const Shape taps = as_sizes(layer.integers("sizes"));
  if (taps.size() != 2 || !is_static(taps)) fail("its sizes {} are not a height and a width", to_string(taps));
  const auto pads = [&](std::int64_t selector::WindowAxis::*side) {
    return layer.add(HostTable(DataType::i64, Shape{4}, 1,
                               [=](Operands in) {
                                 const selector::Window window = sliding.window(spatial_sizes(in[0].shape), taps);
                                 return shape_table({0, 0, window[0].*side, window[1].*side});
                               }),
                     layer.inputs);
  };
  const Value whole =
      padded(layer, layer.inputs[0], pads(&selector::WindowAxis::before), pads(&selector::WindowAxis::after));
  sliding.padding = Sliding::Padding::none;
  return layer.add(Restride([=](Operands in) {
                     const Shape& x = in[0].shape;
                     const selector::Window window = sliding.window(spatial_sizes(x), taps);
                     const selector::WindowAxis& down = window[0];
                     const selector::WindowAxis& across = window[1];
                     return Restride::Reading{{x[0], down.size, across.size, x[1], down.out, across.out},
                                              {0,
                                               {product(x, 1, 4), down.dilation * x[3], across.dilation,
                                                product(x, 2, 4), down.stride * x[3], across.stride}},
                                              {x[0], element_count(joined(taps, {x[1]})), down.out, across.out}};
                   }),
                   {whole});
}

}  // namespace

std::vector<Importer> block_importers() {
  return {
      {"SpaceToDepth", 1, 1, direct(space_to_depth)},      {"DepthToSpace", 1, 1, direct(depth_to_space)},
      {"SpaceToBatch", 4, 4, single(space_to_batch)},      {"BatchToSpace", 4, 4, single(batch_to_space)},
      {"ShuffleChannels", 1, 1, direct(shuffle_channels)}, {"ExtractImagePatches", 1, 1, single(extract_image_patches)},
  };
}

}  // namespace nibble::ir
