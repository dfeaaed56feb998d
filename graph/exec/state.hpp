#pragma once

#include "graph/exec/lane.hpp"
#include "graph/graph.hpp"

namespace nibble::graph {

/// The values of a network's plain variables, which an inference replaces whole. A variable that is a KV cache in pages
/// never has one here.
class State {
 public:
  struct Plain {
    ocl::Buffer current, next;
    std::optional<Shape> shape, next_shape;
  };
  /// One for each variable.
  using Values = std::vector<Plain>;

  State(const std::vector<Variable>& variables, Lanes& lanes)
      : variables_(variables), lanes_(lanes), plain_(variables.size()) {}

  /// A variable's shape, if it has a value, and that value, which stays at one address.
  const std::optional<Shape>& shape(std::size_t variable) const { return plain_[variable].shape; }
  const ocl::Buffer& buffer(std::size_t variable) const { return plain_[variable].current; }

  /// Copies a variable's next value, which takes effect at `commit`.
  void assign(std::size_t variable, const ocl::Buffer& from, const Shape& shape);
  void commit();
  /// Forgets the assignments of an inference that failed.
  void roll_back();

  /// In the type that the model declares. `set` does not check it.
  Tensor get(std::size_t variable);
  void set(std::size_t variable, const Tensor& value);
  void reset(std::size_t variable) { plain_[variable].shape.reset(); }
  /// How many tokens a variable holds along its axis before the last, as a KV cache does. None if the size of that
  /// axis is fixed, as in a recurrent state, from which no token can be taken back.
  std::optional<std::int64_t> tokens(std::size_t variable) const;
  /// Drops the last `count` of those.
  void trim(std::size_t variable, std::int64_t count);

  /// Trades all values for others, so that sequences can take turns on one network. An empty list holds no values.
  void swap(Values& other);
  Values copy() const;

 private:
  ocl::Stream& stream(std::size_t variable) const { return lanes_[variables_[variable].part].stream; }

  const std::vector<Variable>& variables_;
  Lanes& lanes_;
  Values plain_;
};

/// The same values in another type.
Tensor converted(const Tensor& tensor, DataType type);

}  // namespace nibble::graph
