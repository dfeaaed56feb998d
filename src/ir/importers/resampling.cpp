#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/primitives/gather.hpp"
#include "graph/primitives/host_table.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/shifts.hpp"
#include "src/ir/formula.hpp"
#include "src/ir/importers/families.hpp"
#include "src/ir/interpolation.hpp"

namespace nibble::ir {
namespace {

Interpolation interpolation_of(const Layer& layer, bool first_version) {
  Interpolation rule{Interpolation::Mode(layer.choice(
                         "mode", {"nearest", "linear", "linear_onnx", "cubic", "bilinear_pillow", "bicubic_pillow"})),
                     Interpolation::Coordinates(layer.choice(
                         "coordinate_transformation_mode",
                         {"half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners"})),
                     Interpolation::Nearest(layer.choice(
                         "nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"})),
                     layer.flag("antialias", false), layer.real("cube_coeff", -0.75)};
  if (!first_version) return rule;
  if (rule.mode == Interpolation::Mode::linear) rule.mode = Interpolation::Mode::linear_onnx;
  rule.coordinates = layer.flag("align_corners", true) ? Interpolation::Coordinates::align_corners
                                                       : Interpolation::Coordinates::asymmetric;
  rule.nearest = Interpolation::Nearest::simple;
  return rule;
}

Value with_pads(Layer& layer, Value x) {
  const std::array sides{layer.integers("pads_begin"), layer.integers("pads_end")};
  if (std::ranges::count(joined(sides[0], sides[1]), 0) == std::ssize(sides[0]) + std::ssize(sides[1])) return x;
  const auto for_all_axes = [&](const Shape& pads) {
    return layer.add(HostTable(DataType::i64, Shape{rank_of(x)}, 1,
                               [pads](Operands in) {
                                 Shape all = pads;
                                 all.resize(in[0].shape.size());
                                 return shape_table(all);
                               }),
                     {x});
  };
  return layer.add(Pad(Pad::Mode::constant),
                   {x, for_all_axes(sides[0]), for_all_axes(sides[1]), layer.scalar_like(x, 0)});
}

/// An axis's new size and its scale. The operands are the data, the axes, and the sizes or scales.
std::pair<std::int64_t, float> resized(Operands in, std::size_t nth, bool by_scales) {
  same_size(element_count(in[1].shape), element_count(in[2].shape), "the lengths of the axes and of the sizes");
  const auto size = static_cast<float>(in[0].shape[normalise_axis(in[1].value.get_integer(nth), in[0].rank())]);
  const auto given = static_cast<float>(in[2].value.get_float(nth));
  const float out = by_scales ? std::floor((given + 1e-6F) * size) : given;
  if (!(given >= 0 && out <= 1 << 24) || (given == 0 && out > 0))
    fail("an axis of {} cannot be resized by {}", size, given);
  return {static_cast<std::int64_t>(out), by_scales ? given : out / size};
}

/// The nearest integer of that type. f32 holds its lowest value, but not always its highest.
Value saturated(Layer& layer, Value x, DataType type) {
  const Formula above = Formula{&layer, x}.apply("RoundHalfToEven").apply("Maximum", within_type(-0x1p64, type));
  return above.as(type == DataType::u64 ? type : DataType::i64).apply("Minimum", within_type(0x1p64, type)).as(type);
}

Value interpolate(Layer& layer) {
  const bool first_version = layer.has("axes");
  const bool by_scales = layer.choice("shape_calculation_mode", {"sizes", "scales"}) == 1;
  // The fourth version takes both sizes and scales.
  const std::size_t axes_input = first_version || layer.opset() >= 11 ? 2 : 3;
  if (layer.inputs.size() < axes_input) fail("it has {} inputs and takes at least {}", layer.inputs.size(), axes_input);
  const Value target = layer.inputs[by_scales ? axes_input - 1 : 1];
  Shape all_axes(
      static_cast<std::size_t>(std::clamp<std::int64_t>(target->shape ? element_count(*target->shape) : 0, 0, 32)));
  std::iota(all_axes.begin(), all_axes.end(), 0);
  const Value axes = layer.inputs.size() > axes_input ? layer.inputs[axes_input]
                                                      : layer.list(first_version ? layer.integers("axes") : all_axes);
  const std::int64_t count = axes->shape ? element_count(*axes->shape) : dynamic;
  if (count < 1 || count > 32) fail("it must be known how many axes it resizes");

  const Interpolation rule = interpolation_of(layer, first_version);
  const Value x = with_pads(layer, layer.inputs[0]);
  // The nearest element is only picked, and f32 would round a large integer.
  Value result = rule.mode == Interpolation::Mode::nearest ? x : layer.convert(x, DataType::f32);
  for (std::int64_t nth = count; nth-- > 0;) {
    result = resample(layer, result, axes, nth, x, {target}, [=](Operands in, std::size_t axis) {
      bool any_shrinks = false;
      for (std::size_t i = 0; std::cmp_less(i, count); ++i)
        any_shrinks = any_shrinks || resized(in, i, by_scales).second < 1;
      const auto [size, scale] = resized(in, static_cast<std::size_t>(nth), by_scales);
      return rule.taps(in[0].shape[axis], size, scale, any_shrinks);
    });
  }
  return result.type() == x.type() ? result : saturated(layer, result, x.type());
}

/// The positions [out, taps] that `all` name, or their weights with `inner` axes of size 1 behind.
Tensor taps_table(const std::vector<Taps>& all, bool weights, std::size_t inner) {
  std::size_t most = 1;
  for (const Taps& taps : all) most = std::max(most, taps.weights.size());
  Tensor table = new_table(weights ? DataType::f32 : DataType::i64,
                           joined({std::ssize(all), static_cast<std::int64_t>(most)}, Shape(weights ? inner : 0, 1)));
  for (std::size_t i = 0; i < table.get_size(); ++i) {
    const Taps& taps = all[i / most];
    const std::int64_t position = taps.first + static_cast<std::int64_t>(i % most);
    // What has no weight is not read, so an infinity there does not spread. Gather gives 0 for a position past the end.
    const double weight = i % most < taps.weights.size() ? taps.weights[i % most] : 0;
    table.set_float(i, weights ? weight : static_cast<double>(position < 0 || weight == 0 ? max_elements : position));
  }
  return table;
}

}  // namespace

Value resample(Layer& layer, Value x, Value axes, std::int64_t nth, Value like, const Values& values,
               const TapsOf& taps) {
  const auto axis_in = [nth](const Operand& data, const Operand& all) {
    return normalise_axis(all.value.get_integer(static_cast<std::size_t>(nth)), data.rank());
  };
  Values operands{like, axes};
  operands.insert(operands.end(), values.begin(), values.end());
  const auto table = [&](bool weights, const std::optional<Shape>& outline) {
    return layer.add(HostTable(weights ? DataType::f32 : DataType::i64, outline, 1,
                               [=](Operands in) {
                                 const std::size_t axis = axis_in(in[0], in[1]);
                                 return taps_table(taps(in, axis), weights, in[0].shape.size() - axis - 1);
                               }),
                     operands);
  };
  // With a constant axis the ranks stay known.
  const bool is_fixed = like->shape && axes->known && axes->known.get_integer(static_cast<std::size_t>(nth)) != unknown;
  const std::size_t fixed = is_fixed ? axis_in({nullptr, {}, *like->shape}, {nullptr, {}, {}, axes->known}) : 0;
  const auto axis_plus = [&](std::size_t offset) {
    if (is_fixed) return layer.list({static_cast<std::int64_t>(fixed + offset)});
    return layer.add(HostTable(DataType::i64, Shape{1}, 1,
                               [=](Operands in) {
                                 return shape_table({static_cast<std::int64_t>(axis_in(in[0], in[1]) + offset)});
                               }),
                     {like, axes});
  };
  const Shape lines{dynamic, dynamic};
  const Value gathered = layer.add(Gather(), {x, table(false, lines), axis_plus(0)});
  const Value weights =
      table(true, is_fixed ? std::optional(joined(lines, Shape(like->shape->size() - fixed - 1, 1))) : std::nullopt);
  return layer.add(Reduce(Reduction::sum, false),
                   {layer.eltwise("Multiply", {gathered, layer.convert(weights, x.type())}), axis_plus(1)});
}

std::vector<Importer> resampling_importers() {
  return {
      {"Interpolate", 2, 4, single(interpolate)},
  };
}

}  // namespace nibble::ir
