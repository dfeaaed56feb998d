#include "graph/primitives/eltwise.hpp"

#include <cmath>
#include <numeric>

#include "base/elements.hpp"
#include "base/text.hpp"
#include "graph/primitives/shapes.hpp"
#include "kernel_selector/walk.hpp"

namespace nibble::graph {

using selector::Operation;
using selector::Step;

namespace {

Tensor evaluate_step(const Step& step, const std::vector<Tensor>& values) {
  std::vector<const Tensor*> operands;
  Shape shape;
  for (const std::size_t index : step.operands) {
    operands.push_back(&values[index]);
    shape = broadcast_shapes(shape, values[index].get_shape());
  }
  selector::Walk walk{shape, {}};
  for (const Tensor* operand : operands) walk.views.push_back(selector::broadcast_view(operand->get_shape(), shape));

  Tensor result(step.type, shape);
  if (step.operation->result == Operation::Result::chosen) {
    for (std::size_t i = 0; i < result.get_size(); ++i) convert_element(*operands[0], i, result, i);
    return result;
  }
  const DataType type = operands.back()->get_element_type();
  const bool floats = computes_in_floats(*step.operation, type);
  const bool rounds = rounds_result(*step.operation, type);
  std::size_t next = 0;
  walk.merged().for_each([&](const auto& at) {
    std::array<double, 3> real{};
    std::array<std::int64_t, 3> whole{};
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (floats) real[i] = operands[i]->get_float(static_cast<std::size_t>(at[i]));
      if (!floats) whole[i] = operands[i]->get_integer(static_cast<std::size_t>(at[i]));
    }
    if (!floats) return result.set_integer(next++, step.operation->on(type)(whole[0], whole[1], whole[2]));
    const double value = step.operation->on_floats(real[0], real[1], real[2]);
    result.set_float(next++, rounds ? std::rint(value) : value);
  });
  return result;
}

}  // namespace

Eltwise Eltwise::single(std::string_view operation, const std::vector<DataType>& types) {
  const Operation& found = selector::operation(operation);
  if (std::ssize(types) != found.arity) fail("{} takes {} inputs, not {}", found.name, found.arity, types.size());
  const DataType type = types.back();
  for (std::size_t i = found.name == "Select" ? 1 : 0; i < types.size(); ++i) {
    if (types[i] != type)
      fail("the inputs of {} differ in type: {} and {}", found.name, to_string(types[i]), to_string(type));
  }
  if (is_floating(type) && found.on_floats == nullptr) fail("{} does not take {}", found.name, to_string(type));
  std::vector<std::size_t> operands(types.size());
  std::iota(operands.begin(), operands.end(), 0);
  // On a boolean, ~ would give another true value.
  const Operation& chosen =
      found.name == "BitwiseNot" && type == DataType::boolean ? selector::operation("LogicalNot") : found;
  return Eltwise({{&chosen, operands, found.result == Operation::Result::boolean ? DataType::boolean : type}});
}

Eltwise Eltwise::convert(DataType type) { return Eltwise({{&selector::operation("Convert"), {0}, type}}); }

std::string Eltwise::details() const {
  std::vector<std::string> names;
  for (const Step& step : steps) names.emplace_back(step.operation->name);
  return join(names);
}

std::optional<Shape> Eltwise::output_shape(Operands in) const {
  Shape shape;
  for (const Operand& operand : in) shape = broadcast_shapes(shape, operand.shape);
  return shape;
}

void Eltwise::evaluate(Operands in, Tensor& out) const {
  std::vector<Tensor> values;
  for (const Operand& operand : in) values.push_back(operand.value);
  for (const Step& step : steps) values.push_back(evaluate_step(step, values));
  out = values.back();
}

selector::Eltwise Eltwise::describe(Operands in, const Shape& out) const {
  selector::Eltwise params{{}, {}, steps, out};
  for (const Operand& operand : in) {
    params.types.push_back(operand.type);
    params.shapes.push_back(operand.shape);
  }
  return params;
}

selector::Selection Eltwise::select(Operands in, const Shape& out, const SelectionContext& context) const {
  return selector::select(describe(in, out), context);
}

}  // namespace nibble::graph
