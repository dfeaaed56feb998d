#pragma once

#include <vector>

#include "kernel_selector/eltwise/operations.hpp"
#include "kernel_selector/kernel.hpp"
#include "nibble/shape.hpp"

namespace nibble::selector {

/// One operation of an expression. Operands are numbered: the inputs first, then the earlier steps.
struct Step {
  const Operation* operation;
  std::vector<std::size_t> operands;
  DataType type;
};

/// Whether a step whose last operand has this type computes in floating point.
inline bool computes_in_floats(const Operation& operation, DataType operand) {
  return is_floating(operand) || operation.on_integers == nullptr;
}

/// Whether it does so for an integer, and rounds the result to the nearest.
inline bool rounds_result(const Operation& operation, DataType operand) {
  return !is_floating(operand) && operation.on_integers == nullptr && !operation.truncates;
}

/// Says that an operand is entry `index` of `size` along an axis of its input.
struct PickedInput {
  std::size_t input, axis;
  std::int64_t size, index;
};

/// An expression of inputs that are broadcast to one shape. Its last step is the output.
struct Eltwise {
  static constexpr std::size_t max_inputs = 4;

  std::vector<DataType> types;
  std::vector<Shape> shapes;
  std::vector<Step> steps;
  Shape shape;
  /// At most one for an input, whose entry in `shapes` lacks that axis.
  std::vector<PickedInput> picks = {};
};

/// OpenCL C that computes `result` from INPUT(0) and so on, without the last semicolon.
std::string statements(const Eltwise& eltwise);

KernelList<Eltwise> kernels(const Eltwise&);

}  // namespace nibble::selector
