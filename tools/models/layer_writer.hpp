#pragma once

#include <fmt/format.h>

#include <limits>

#include "tools/models/random_weights.hpp"

namespace nibble::models {

/// A synthetic model while it is being written, and short names for the layers that all its parts are made of.
class LayerWriter {
 public:
  using Port = IrBuilder::Port;

  LayerWriter(const Architecture& architecture, const std::filesystem::path& folder, std::uint64_t seed)
      : a_(architecture), ir_(folder), weights_(ir_, architecture, seed) {}

 protected:
  static constexpr std::int64_t to_the_end = std::numeric_limits<std::int64_t>::max();

  Port index(std::int64_t value) { return ir_.scalar(static_cast<double>(value), DataType::i64); }
  Port list(const std::vector<std::int64_t>& values) { return ir_.integers(values); }
  Port reshape(Port x, Port shape, bool special_zero = false) {
    return ir_.op("Reshape", {x, shape}, {{"special_zero", special_zero ? "true" : "false"}});
  }
  Port concat(const std::vector<Port>& parts, int axis = 0) {
    return ir_.op("Concat", parts, {{"axis", std::to_string(axis)}});
  }
  Port unsqueeze(Port x, const std::vector<std::int64_t>& axes) { return ir_.op("Unsqueeze", {x, list(axes)}); }
  Port shape_of(Port x) { return ir_.op("ShapeOf", {x}, {{"output_type", "i64"}}); }
  Port gather(Port x, Port indices) { return ir_.op("Gather", {x, indices, index(0)}); }
  Port size_of(Port x, std::int64_t axis) { return gather(shape_of(x), index(axis)); }
  Port expand(Port x, Port shape) { return ir_.op("Broadcast", {x, shape}, {{"mode", "bidirectional"}}); }
  Port reduce(const std::string& type, Port x, std::int64_t axis, bool keep) {
    return ir_.op(type, {x, list({axis})}, {{"keep_dims", keep ? "true" : "false"}});
  }
  Port product(Port x, Port weights, const std::string& name) {
    return ir_.named(ir_.op("MatMul", {x, weights}, {{"transpose_a", "false"}, {"transpose_b", "true"}}),
                     prefix_ + name);
  }
  Port slice(Port x, std::int64_t axis, std::int64_t start, std::int64_t stop, std::int64_t step = 1) {
    return ir_.op("Slice", {x, list({start}), list({stop}), list({step}), list({axis})});
  }
  /// `rows` is {N}, or {experts, N}.
  Port linear(Port x, const Shape& rows, std::int64_t k, double gain, bool bias, const std::string& name) {
    const Port y = product(x, weights_.matrix(rows, k, gain), name);
    const Shape shape{rows.size() > 1 ? rows.front() : 1, 1, rows.back()};
    return bias ? ir_.op("Add", {y, weights_.uniform(DataType::f32, shape, -0.3, 0.3)}) : y;
  }

  const Architecture& a_;
  IrBuilder ir_;
  RandomWeights weights_;
  /// Of the names of the current layer's products.
  std::string prefix_;
};

}  // namespace nibble::models
