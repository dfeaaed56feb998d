#include "graph/exec/state.hpp"

#include <algorithm>
#include <cstring>

#include "graph/primitives/shapes.hpp"

namespace nibble::graph {
namespace {

DataType stored_type(const Variable& variable) { return is_floating(variable.type) ? DataType::f32 : variable.type; }

}  // namespace

Tensor converted(const Tensor& tensor, DataType type) {
  if (tensor.get_element_type() == type) return tensor;
  if (is_floating(tensor.get_element_type())) return Tensor::from_floats(type, tensor.get_shape(), tensor.to_floats());
  return Tensor::from_integers(type, tensor.get_shape(), tensor.to_integers());
}

void State::assign(std::size_t variable, const ocl::Buffer& from, const Shape& shape) {
  Plain& plain = plain_[variable];
  const std::size_t bytes = byte_size(stored_type(variables_[variable]), shape);
  if (!plain.next || plain.next.size() < bytes) {
    plain.next = {};
    plain.next = stream(variable).runtime().allocate(std::max(
        bytes,
        std::min(bytes + bytes / 4, static_cast<std::size_t>(stream(variable).runtime().caps().max_allocation))));
  }
  stream(variable).queue().copy(from, plain.next, bytes);
  plain.next_shape = shape;
}

void State::commit() {
  for (Plain& plain : plain_) {
    if (!plain.next_shape) continue;
    std::swap(plain.current, plain.next);
    plain.shape = std::exchange(plain.next_shape, std::nullopt);
  }
}

void State::roll_back() {
  for (Plain& plain : plain_) plain.next_shape.reset();
}

Tensor State::get(std::size_t variable) {
  const Variable& declared = variables_[variable];
  const Plain& plain = plain_[variable];
  Shape shape = plain.shape.value_or(declared.shape.value_or(Shape{0}));
  std::ranges::replace(shape, dynamic, 0);
  const Tensor value(stored_type(declared), shape);
  if (plain.shape) stream(variable).download(plain.current, value);
  return converted(value, declared.type);
}

void State::set(std::size_t variable, const Tensor& value) {
  const Variable& declared = variables_[variable];
  plain_[variable].current = stream(variable).upload(converted(value, stored_type(declared)));
  plain_[variable].shape = value.get_shape();
  stream(variable).finish();
}

std::optional<std::int64_t> State::tokens(std::size_t variable) const {
  const std::optional<Shape>& declared = variables_[variable].shape;
  const std::optional<Shape>& shape = plain_[variable].shape;
  if (declared && (declared->size() < 2 || declared->rbegin()[1] > 0)) return std::nullopt;
  return shape && shape->size() >= 2 ? shape->rbegin()[1] : 0;
}

void State::trim(std::size_t variable, std::int64_t count) {
  Plain& plain = plain_[variable];
  Shape shape = *plain.shape;
  const DataType type = stored_type(variables_[variable]);
  const std::size_t old_line = byte_size(type, sizes(shape, shape.size() - 2, shape.size()));
  shape[shape.size() - 2] -= count;
  const std::size_t line = byte_size(type, sizes(shape, shape.size() - 2, shape.size()));
  const ocl::Buffer trimmed = stream(variable).runtime().allocate(byte_size(type, shape));
  stream(variable).queue().copy(
      plain.current, trimmed,
      {static_cast<std::size_t>(product(shape, 0, shape.size() - 2)), line, 0, old_line, 0, line});
  plain.current = trimmed;
  plain.shape = shape;
}

void State::swap(Values& other) {
  other.resize(plain_.size());
  // Buffers trade their contents and not their places, to which launches are bound.
  const Values held = plain_;
  std::ranges::copy(other, plain_.begin());
  other = held;
}

State::Values State::copy() const {
  Values values(plain_.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!plain_[i].shape) continue;
    values[i].shape = plain_[i].shape;
    const std::size_t bytes = byte_size(stored_type(variables_[i]), *values[i].shape);
    values[i].current = stream(i).runtime().allocate(bytes);
    stream(i).queue().copy(plain_[i].current, values[i].current, bytes);
  }
  return values;
}

}  // namespace nibble::graph
