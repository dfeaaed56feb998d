#include <algorithm>
#include <cmath>

#include "base/elements.hpp"
#include "kernel_selector/eltwise/operations.hpp"
#include "src/ir/formula.hpp"
#include "src/ir/importers/families.hpp"

namespace nibble::ir {
namespace {

/// A layer whose attribute picks an elementwise operation.
template <class Pick>
auto elementwise(Pick pick) {
  return single([pick](Layer& layer) {
    Values inputs = layer.inputs;
    const bool from_axis = layer.choice("auto_broadcast", {"numpy", "none", "explicit", "pdpd"}) == 3;
    if (const std::int64_t axis = layer.integer("auto_broadcast.auto_broadcast_axis", -1); from_axis && axis >= 0)
      inputs.back() = layer.aligned(inputs.back(), inputs[inputs.size() > 1 ? inputs.size() - 2 : 0], axis);
    return layer.eltwise(pick(layer), inputs);
  });
}

Values convert(Layer& layer) {
  const DataType type = layer.declared_type = layer.type("destination_type");
  if (is_packed(type)) fail("a tensor of {} can only be a constant", to_string(type));
  return {layer.convert(layer.inputs[0], type)};
}

Values swish(Layer& layer) {
  const Value x = layer.inputs[0];
  if (layer.inputs.size() == 1) return {layer.eltwise("Silu", {x})};
  return {layer.eltwise("Multiply", {x, layer.eltwise("Sigmoid", {layer.eltwise("Multiply", layer.inputs)})})};
}

Value clamp(Layer& layer) {
  const Value x = layer.inputs[0];
  if (is_floating(x.type())) return clamped(layer, x, layer.real("min"), layer.real("max"));
  return clamped(layer, x, within_type(std::ceil(layer.real("min")), x.type()),
                 within_type(std::floor(layer.real("max")), x.type()));
}

Value convert_like(Layer& layer) {
  const DataType type = layer.inputs[1].type();
  return layer.convert(layer.inputs[0], layer.declared_type = is_floating(type) ? layer.declared_types[1] : type);
}

Value is_inf(Layer& layer) {
  const Value x = layer.inputs[0];
  Value result = layer.eltwise("IsInf", {x});
  for (const auto& [attribute, other_side] : {std::pair{"detect_negative", "Greater"}, {"detect_positive", "Less"}}) {
    if (!layer.flag(attribute, true))
      result = layer.eltwise("LogicalAnd", {result, layer.eltwise(other_side, {x, layer.scalar_like(x, 0)})});
  }
  return result;
}

/// A list of slopes goes with the channels, if it is as long.
Value parametric_relu(Layer& layer) {
  const Value x = layer.inputs[0];
  const Value slope = layer.inputs[1];
  if (rank_of(slope) != 1 || rank_of(x) == 0 || rank_of(x) == 1) return layer.eltwise("PReLU", layer.inputs);
  if (x->shape && (*x->shape)[1] != dynamic)
    return layer.eltwise("PReLU", {x, (*x->shape)[1] == (*slope->shape)[0] ? layer.aligned(slope, x, 1) : slope});
  return layer.eltwise("PReLU", {x, layer.reshape(slope, dynamic, {x, slope}, {}, [](Operands in) {
                                   const bool by_channel = in[0].rank() > 1 && in[0].shape[1] == in[1].shape[0];
                                   return joined(in[1].shape, Shape(by_channel ? in[0].shape.size() - 2 : 0, 1));
                                 })});
}

Value fake_quantize(Layer& layer) {
  const auto apply = [&](std::string_view operation, Value a, Value b) { return layer.eltwise(operation, {a, b}); };
  const Value x = layer.inputs[0];
  const Value low = layer.inputs[1];
  const Value high = layer.inputs[2];
  const Value out_low = layer.inputs[3];
  const Value out_high = layer.inputs[4];
  if (layer.integer("levels") < 2) fail("it has {} levels", layer.integer("levels"));
  const Value steps = layer.scalar_like(x, static_cast<double>(layer.integer("levels") - 1));
  const Value level = layer.eltwise("RoundHalfToEven", {apply("Multiply", apply("Subtract", x, low),
                                                              apply("Divide", steps, apply("Subtract", high, low)))});
  const Value inside =
      apply("Add", apply("Multiply", level, apply("Divide", apply("Subtract", out_high, out_low), steps)), out_low);
  const Value not_below = layer.eltwise("Select", {apply("Greater", x, apply("Maximum", low, high)), out_high, inside});
  return layer.eltwise("Select", {apply("LessEqual", x, apply("Minimum", low, high)), out_low, not_below});
}

/// OpenCL has no such function. These are Mike Giles's two polynomials for single precision.
Value inverse_erf(Layer& layer) {
  const Formula x{&layer, layer.inputs[0]};
  const Formula w = 0 - ((1 - x) * (x + 1.0)).apply("Log");
  const Formula centre = (w - 2.5).polynomial({2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06,
                                               0.00021858087, -0.00125372503, -0.00417768164, 0.246640727, 1.50140941});
  const Formula tail = (w.apply("Sqrt") - 3.0)
                           .polynomial({-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
                                        -0.0076224613, 0.00943887047, 1.00167406, 2.83297682});
  return x * (w < 5.0).pick(centre, w.apply("IsInf").pick(w, tail));
}

/// Of an integer other than 0, the specification makes it the end of the type's range.
Value inverse_tanh(Layer& layer) {
  const Formula x{&layer, layer.inputs[0]};
  if (is_floating(x.value.type())) return x.apply("Atanh");
  const auto end = [&](double side) { return x.number(within_type(side * 0x1p64, x.value.type())); };
  return (x < 0.0).pick(end(-1), (x < 1.0).pick(x, end(1)));
}

bool is_our_own(std::string_view name) {
  constexpr std::array names{"TruncatingDivide", "RoundHalfToEven", "RoundHalfAwayFromZero", "ExponentialUnit", "Silu",
                             "GeluErf",          "GeluTanh"};
  return std::ranges::count(names, name) > 0;
}

}  // namespace

std::vector<Importer> elementwise_importers() {
  std::vector<Importer> all{
      {"Convert", 1, 1, convert},
      {"Divide", 2, 2,
       elementwise([](const Layer& layer) { return layer.flag("m_pythondiv", true) ? "Divide" : "TruncatingDivide"; })},
      {"Gelu", 1, 1, elementwise([](const Layer& layer) {
         return layer.choice("approximation_mode", {"erf", "tanh"}) == 0 ? "GeluErf" : "GeluTanh";
       })},
      {"Round", 1, 1, elementwise([](const Layer& layer) {
         return layer.choice("mode", {"half_to_even", "half_away_from_zero"}) == 0 ? "RoundHalfToEven"
                                                                                   : "RoundHalfAwayFromZero";
       })},
      {"Swish", 1, 2, swish},

      {"Clamp", 1, 1, single(clamp)},
      {"ConvertLike", 2, 2, single(convert_like)},
      {"IsInf", 1, 1, single(is_inf)},
      {"PReLU", 2, 2, single(parametric_relu)},
      {"Elu", 1, 1, single([](Layer& layer) {
         return layer.eltwise("ExponentialUnit",
                              {layer.inputs[0], layer.scalar_like(layer.inputs[0], layer.real("alpha"))});
       })},
      {"Selu", 3, 3, single([](Layer& layer) {
         return layer.eltwise("Multiply",
                              {layer.eltwise("ExponentialUnit", {layer.inputs[0], layer.inputs[1]}), layer.inputs[2]});
       })},
      {"HardSigmoid", 3, 3, single([](Layer& layer) {
         return clamped(
             layer,
             layer.eltwise("Add", {layer.eltwise("Multiply", {layer.inputs[0], layer.inputs[1]}), layer.inputs[2]}), 0,
             1);
       })},
      {"Atanh", 1, 1, single(inverse_tanh)},
      {"ErfInv", 1, 1, single(inverse_erf)},
      {"Xor", 2, 2, elementwise([](const Layer&) { return "LogicalXor"; })},
      {"FakeQuantize", 5, 5, single(fake_quantize)},
  };
  for (const selector::Operation& operation : selector::operations()) {
    if (std::ranges::count(all, operation.name, &Importer::type) > 0) continue;
    const auto arity = static_cast<std::size_t>(operation.arity);
    all.push_back({operation.name, arity, arity, elementwise([&](const Layer&) { return operation.name; }),
                   !is_our_own(operation.name)});
  }
  return all;
}

}  // namespace nibble::ir
